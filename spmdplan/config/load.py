"""From a TOML file or a dict, and its overrides, to a checked config."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmdplan.config.model import Model, read_model
from spmdplan.config.schema import (
    TABLES,
    ClusterTable,
    Data,
    Optimizer,
    Pins,
    Train,
    read_table,
    shown,
    unknown_key,
)
from spmdplan.data.text import decode
from spmdplan.errors import InputError
from spmdplan.layout.cluster import is_hardware_file

Source = str | os.PathLike[str] | Mapping[str, Any]

_MAX_BYTES = 2**20


@dataclass(frozen=True)
class Config:
    model: Model
    data: Data
    train: Train
    optimizer: Optimizer
    cluster: ClusterTable
    parallel: Pins
    out: Path


@contextmanager
def naming(source: Source) -> Iterator[None]:
    """Starts the message of any mistake inside with the config file's name."""
    try:
        yield
    except InputError as error:
        if isinstance(source, str | os.PathLike):
            error.args = (f"{os.fspath(source)}: {error}",)
        raise


def load(source: Source, overrides: Mapping[str, Any] | None = None) -> Config:
    """`overrides` maps dotted keys to values, and None removes a key."""
    if isinstance(source, Mapping):
        tables, name = _copied(source), "run"
    elif isinstance(source, str | os.PathLike):
        tables, name = _read(Path(source).expanduser()), Path(source).stem
    else:
        raise InputError(f"a config is a path or a dict of tables, not {shown(source)}")
    _override(tables, overrides or {})
    for key in tables:
        if key not in ("model", *TABLES):
            raise InputError(unknown_key(str(key), "", ["model", *TABLES]))
    read: dict[str, Any] = {key: read_table(key, schema, tables.get(key, {})) for key, schema in TABLES.items()}
    out = Path(read["train"].out or Path("runs", name)).expanduser()
    return Config(model=read_model(tables.get("model", {}), read["data"].seq_len), out=out, **read)


def parse_setting(setting: str) -> tuple[str, Any]:
    """`table.key=value`, where the value is TOML, or else a bare string."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise InputError(f"--set {setting} has no value; write --set table.key=value")
    try:
        [value] = tomllib.loads(f"value = {text}").values()
    except ValueError:
        value = text
    return key, value


def _copied(tables: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _copied(value) if isinstance(value, Mapping) else value for key, value in tables.items()}


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config: {error.strerror}; `spmdplan init` writes an example") from None
    if len(raw) > _MAX_BYTES:
        raise InputError("this is over 1 MiB, so it is not a config")
    text = decode(raw, "the config")
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not valid TOML: {error}{_syntax_hint(text)}") from None
    _anchor_paths(tables, path.parent)
    return tables


def _syntax_hint(text: str) -> str:
    code = "\n".join(line.partition("#")[0] for line in text.splitlines())
    if any(quote in code for quote in "\u201c\u201d\u2018\u2019"):
        return '; it has curly quotes, and TOML takes only straight ones (")'
    return "; it has a no-break space" if "\u00a0" in code else ""


def _anchor_paths(tables: dict[str, Any], folder: Path) -> None:
    """Paths in a file start at its folder."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [anchored(item) for item in value]
        return str(folder / os.path.expanduser(value)) if isinstance(value, str) and value.strip() else value

    for name, key in (("data", "path"), ("train", "out"), ("cluster", "device")):
        table = tables.get(name)
        if isinstance(table, dict) and key in table and (key != "device" or is_hardware_file(folder / str(table[key]))):
            table[key] = anchored(table[key])


def _override(tables: dict[str, Any], overrides: Mapping[str, Any]) -> None:
    if overrides.get("model.preset") is not None and isinstance(tables.get("model"), dict):
        # A new preset replaces the file's sizes, which would otherwise override it.
        tables["model"] = {key: value for key, value in tables["model"].items() if key == "dropout"}
    for dotted, value in overrides.items():
        *path, key = str(dotted).split(".")
        table = tables
        for part in path:
            table = table.setdefault(part, {})
            if not isinstance(table, dict):
                raise InputError(f"cannot set {dotted}: {part} is not a table")
        if value is not None:
            table[key] = _copied(value) if isinstance(value, Mapping) else value
        elif key in table:
            del table[key]
        elif not path or (len(path) == 1 and path[0] in TABLES):
            known = TABLES[path[0]].model_fields if path else ["model", *TABLES]
            if key not in known:
                raise InputError(unknown_key(key, ".".join(path), known))
