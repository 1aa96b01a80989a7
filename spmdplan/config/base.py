"""The Hugging Face `config.json` that `model.pretrained` or `model.config` names."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from spmdplan.data.hub import commit_of, hub_file, is_local, read_json
from spmdplan.errors import InputError

RUN_COPY = "model-origin.json"  # in a run's folder: what `model.config` held
_MAX_BYTES = 2**24


@dataclass(frozen=True)
class Base:
    source: str  # a hub name or a path
    revision: str | None  # as it was asked for
    commit: str | None  # that the hub gave for it
    settings: Mapping[str, Any]  # the file's entries

    def text(self) -> str:
        """The run's copy."""
        source = os.path.abspath(os.path.expanduser(self.source)) if is_local(self.source) else self.source
        return json.dumps(asdict(replace(self, source=source)), indent=2) + "\n"


def pretrained_base(source: str, revision: str | None) -> Base:
    _require_hub_name(source, revision)
    return _read(source, revision, hub_file(source, "config.json", revision))


def config_base(source: str, revision: str | None, run: Path | None) -> Base:
    """`source` may also be the file itself. If it has gone, the copy of a `run` that was made from it stands in."""
    _require_hub_name(source, revision)
    path = Path(source).expanduser()
    try:
        if is_local(source) and not os.path.exists(path):
            raise InputError("there is no such file or folder")
        file = path if os.path.isfile(path) else hub_file(source, "config.json", revision)
    except InputError:
        if run and (copy := _copy_in(run, source, revision)):
            return copy
        raise
    return _read(source, revision, file)


def _require_hub_name(source: str, revision: str | None) -> None:
    if revision and is_local(source):
        raise InputError(f"this is a path, and model.revision = {revision!r} is for a name on the hub; remove it")


def _read(source: str, revision: str | None, file: Path) -> Base:
    if file.stat().st_size > _MAX_BYTES:
        raise InputError(f"{file} is over 16 MiB, so it is not a config.json")
    return Base(source, revision, None if is_local(source) else commit_of(file), read_json(file))


def _copy_in(run: Path, source: str, revision: str | None) -> Base | None:
    try:
        copy = TypeAdapter(Base).validate_python(read_json(run / RUN_COPY))
    except (InputError, ValidationError):
        return None
    # A folder that has gone looks like a name on the hub, and so was not joined to the config's folder.
    is_same = copy.source in (source, os.path.abspath(os.path.expanduser(source))) or copy.source.endswith(f"/{source}")
    return copy if is_same and copy.revision == revision else None
