"""The `[model]` table. Families are found through entry points, and each brings its own keys."""

import dataclasses
import importlib
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from typing import Annotated, Any

from pydantic import create_model

from spmdplan.config.schema import Table, read_table, shown
from spmdplan.config.values import Amount, Flag, Size, Text, Whole, within
from spmdplan.data.hub import hub_file, read_json
from spmdplan.errors import InputError, nearest_word, suggest

_KINDS: dict[Any, Any] = {int: Size, float: Amount, bool: Flag, str: Text}
_KEPT = ("max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
_LAYERS = Annotated[Whole, within(1, 2**16)]


@dataclass(frozen=True)
class Model:
    family: str
    preset: str | None
    build: Any  # a subclass of `spmdplan.nn.LanguageModel`
    sizes: Any  # an instance of its `sizes_type`
    overridden: tuple[str, ...]  # the keys in which it differs from its preset
    pretrained: str | None = None  # the folder or hub name of its first weights
    kept: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # config.json's entries that export keeps


def read_model(table: Any, seq_len: int) -> Model:
    if not isinstance(table, Mapping):
        raise InputError(f"model = {shown(table)} must be a table, [model]")
    given = {key: value for key, value in table.items() if value is not None}
    family, preset = (given.pop(key, None) for key in ("family", "preset"))
    family = None if family is None else str(family).strip()
    if family is not None and ":" not in family:
        family = family.lower()
    if "pretrained" in given:
        return _pretrained(family, given | ({} if preset is None else {"preset": preset}), seq_len)
    if family is None and preset is None:
        misspelt = [key for key in given if nearest_word(str(key), ["family", "preset", "pretrained"])]
        hint = f" (did you mean model.{misspelt[0]} for it?)" if misspelt else ""
        raise InputError(
            f"model.family, model.preset or model.pretrained is required{hint}; "
            f"the families are {', '.join(_families())}"
        )

    inherited: dict[str, Any] = {}
    if preset is not None:
        preset = str(preset).strip().lower()
        family = _family_of(preset, family)
        inherited = dataclasses.asdict(_load(family).presets[preset])
    assert family is not None
    build = _load(family)
    values = dict(read_table("model", _schema(build.sizes_type), inherited | given))
    overridden = tuple(key for key in given if inherited and values[key] != inherited[key])
    return Model(family, preset, build, build.sizes_type(**values).checked(seq_len), overridden)


def _pretrained(family: str | None, given: dict[str, Any], seq_len: int) -> Model:
    source = read_table("model", _Pretrained, {"pretrained": given.pop("pretrained")}).pretrained
    if extra := [key for key in given if key != "dropout"]:
        raise InputError(f"model.{extra[0]} cannot stand beside model.pretrained, which gives the sizes; remove it")
    try:
        config = read_json(hub_file(source, "config.json"))
        families = [family] if family else _families()
        owners = {hub.model_type: name for name in families if (hub := _load(name).hub)}
        if (kind := str(config.get("model_type"))) not in owners:
            raise InputError(f"model_type = {kind!r} is not supported; use a model of type {' or '.join(owners)}")
        hub = _load(owners[kind]).hub
        hub.require(config, quantization_config=(), auto_map=({},))
        model = read_model({"family": owners[kind], **hub.sizes(config), **given}, seq_len)
    except InputError as error:
        raise InputError(f"model.pretrained = {source!r}: {error}") from None
    return dataclasses.replace(model, pretrained=source, kept={key: config[key] for key in _KEPT if key in config})


class _Pretrained(Table):
    pretrained: Text


@cache
def _families() -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group="spmdplan.models")}


def presets() -> list[str]:
    return [name for family in _families() for name in _load(family).presets]


def _family_of(preset: str, family: str | None) -> str:
    families = dict.fromkeys([*_families(), family] if family else _families())
    owners = {name: own for own in families for name in _load(own).presets}
    if preset not in owners:
        raise InputError(f"model.preset = {preset!r} is not known; {suggest(preset, owners)}")
    if family is not None and preset not in _load(family).presets:
        raise InputError(f"model.preset = {preset!r} is of model.family = {owners[preset]!r}, not {family!r}")
    return family or owners[preset]


def _load(family: str) -> Any:
    target = _families().get(family, family)
    if not re.fullmatch(r"\w[\w.]*:\w+", target):
        raise InputError(f"model.family = {family!r} is not known; {suggest(family, _families())}")
    module, name = target.split(":")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"model.family = {family!r} cannot be imported: {error}") from None
    if not dataclasses.is_dataclass(getattr(found, "sizes_type", None)):
        raise InputError(
            f"model.family = {family!r} does not follow the stage protocol; subclass spmdplan.nn.LanguageModel, "
            "or train it with spmdplan.parallelize, which needs none"
        )
    return found


@cache
def _schema(sizes_type: Any) -> type[Table]:
    hints = typing.get_type_hints(sizes_type, include_extras=True)  # with which a family checks a key of its own
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(sizes_type):
        hint = hints[field.name]
        base = next((kind for kind in _KINDS if hint in (kind, kind | None)), None)
        kind = _LAYERS if field.name == "layers" else _KINDS.get(base, hint)
        is_required = field.default is dataclasses.MISSING
        fields[field.name] = (kind, ... if is_required else field.default)
    return create_model("ModelTable", __base__=Table, **fields)
