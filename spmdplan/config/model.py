"""The `[model]` table. Families are found through entry points, and each brings its own keys."""

import dataclasses
import importlib
import re
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

from pydantic import create_model

from spmdplan.config.base import Base, config_base, pretrained_base
from spmdplan.config.schema import Table, read_table, shown
from spmdplan.config.values import Amount, Flag, Size, Text, Whole, within
from spmdplan.errors import InputError, nearest_word, suggest

# These say how a model is trained and not what it is, so they may stand beside `pretrained`.
TRAINING_KEYS = ("dropout", "balance_loss", "capacity_factor")

_KINDS: dict[Any, Any] = {int: Size, float: Amount, bool: Flag, str: Text}
_KEPT = ("max_position_embeddings", "bos_token_id", "eos_token_id", "pad_token_id")
_LAYERS = Annotated[Whole, within(1, 2**16)]


@dataclass(frozen=True)
class Model:
    family: str
    preset: str | None
    build: Any  # a subclass of `spmdplan.nn.LanguageModel`
    sizes: Any  # an instance of its `sizes_type`
    overridden: tuple[str, ...]  # the keys in which it differs from its preset or its `config`
    pretrained: str | None = None  # the folder or hub name of its first weights
    config: str | None = None  # the file, folder or hub name that gave only its sizes
    base: Base | None = None  # the config.json of either
    notes: tuple[str, ...] = ()  # on the keys that were given and have no effect

    @property
    def revision(self) -> str | None:
        """At which files are fetched from the hub: a commit, which stays the same if its branch moves on."""
        return (self.base.commit or self.base.revision) if self.base else None

    @property
    def kept(self) -> dict[str, Any]:
        """The entries of a pretrained model's config.json that export keeps."""
        settings = self.base.settings if self.base and self.pretrained else {}
        return {key: settings[key] for key in _KEPT if key in settings}


def read_model(table: Any, seq_len: int, run: Path | None = None, carried: Collection[str] = ()) -> Model:
    """`run` is the run's folder. The `carried` keys were written for another model, and count if this one has them."""
    if not isinstance(table, Mapping):
        raise InputError(f"model = {shown(table)} must be a table, [model]")
    given = {key: value for key, value in table.items() if value is not None}
    family, preset = (given.pop(key, None) for key in ("family", "preset"))
    family = None if family is None else str(family).strip()
    if family is not None and ":" not in family:
        family = family.lower()
    named = read_table("model", _Named, {key: given.pop(key, None) for key in _Named.model_fields})
    sources = {"pretrained": named.pretrained, "config": named.config, "preset": preset}
    if len(keys := [key for key, value in sources.items() if value is not None]) > 1:
        raise InputError(f"model.{keys[1]} cannot stand beside model.{keys[0]}, which gives the sizes; remove it")
    if named.pretrained or named.config:
        return _from_hub(family, named, given, seq_len, run, carried)
    if named.revision:
        raise InputError("model.revision is for model.pretrained or model.config; set one of them, or remove it")
    if family is None and preset is None:
        misspelt = [key for key in given if nearest_word(str(key), ["family", *sources])]
        hint = f" (did you mean model.{misspelt[0]} for it?)" if misspelt else ""
        raise InputError(
            f"model.family, model.preset or model.pretrained is required{hint}, or else model.config; "
            f"the families are {', '.join(_families())}"
        )

    inherited: dict[str, Any] = {}
    if preset is not None:
        preset = str(preset).strip().lower()
        family = _family_of(preset, family)
        inherited = dataclasses.asdict(_load(family).presets[preset])
    assert family is not None
    return dataclasses.replace(_sized(family, inherited, given, seq_len, carried), preset=preset)


def _sized(
    family: str, inherited: Mapping[str, Any], given: Mapping[str, Any], seq_len: int, carried: Collection[str]
) -> Model:
    build = _load(family)
    schema = _schema(build.sizes_type)
    given = {key: value for key, value in given.items() if key in schema.model_fields or key not in carried}
    for key in given:
        if key not in schema.model_fields and (advice := _advice(str(key), family, schema.model_fields)):
            raise InputError(f"model.{key} is not a key of model.family = {family!r}; {advice}")
    values = dict(read_table("model", schema, {**inherited, **given}))
    changed = tuple(key for key in given if values[key] != inherited.get(key, schema.model_fields[key].default))
    sizes = build.sizes_type(**values).checked(seq_len)
    notes = tuple(f"model.{key} has no effect, since {why}" for key, why in sizes.idle_keys().items() if key in changed)
    return Model(family, None, build, sizes, changed if inherited else (), notes=notes)


def _advice(key: str, family: str, known: Collection[str]) -> str | None:
    """For a key that is Hugging Face's, or another family's."""
    hubs = (hub for name in (family, *_families()) if (hub := _load(name).hub))
    ours = next(filter(None, (hub.key_for(key) for hub in hubs)), key)
    if ours in known:
        return f"did you mean model.{ours}?"
    owners = [name for name in sorted(_families()) if ours in _schema(_load(name).sizes_type).model_fields]
    return f"model.{ours} is only for {', '.join(owners)}" if owners else None


class _Named(Table):
    pretrained: Text | None = None
    config: Text | None = None
    revision: Text | None = None


def _from_hub(
    family: str | None, named: _Named, given: dict[str, Any], seq_len: int, run: Path | None, carried: Collection[str]
) -> Model:
    key, source = ("pretrained", named.pretrained) if named.pretrained else ("config", named.config)
    assert source is not None
    if named.pretrained and (extra := [own for own in given if own not in TRAINING_KEYS]):
        raise InputError(f"model.{extra[0]} cannot stand beside model.pretrained, which gives the sizes; remove it")
    try:
        base = pretrained_base(source, named.revision) if named.pretrained else config_base(source, named.revision, run)
        settings = base.settings
        if named.config and isinstance(settings.get("text_config"), dict):  # of a model that takes pictures too
            settings = settings["text_config"]
        owner = _owner(settings, [family] if family else _families())
        hub = _load(owner).hub
        hub.check_auto_map(base.settings)
        model = _sized(owner, hub.sizes(settings), given, seq_len, carried)
    except InputError as error:
        raise InputError(f"model.{key} = {source!r}: {error}") from None
    overridden = () if named.pretrained else model.overridden
    return dataclasses.replace(
        model, overridden=overridden, pretrained=named.pretrained, config=named.config, base=base
    )


def _owner(settings: Mapping[str, Any], families: Collection[str]) -> str:
    """The family that reads this config.json."""
    owners = {kind: name for name in families if (hub := _load(name).hub) for kind in hub.model_types}
    if not owners:
        raise InputError(f"model.family = {min(families)!r} does not say how Hugging Face stores it; give it a `hub`")
    if (kind := settings.get("model_type")) is None:
        raise InputError(f"it has no model_type; name a Hugging Face config.json of type {' or '.join(owners)}")
    if str(kind) not in owners:
        raise InputError(f"model_type = {kind!r} is not supported; use a model of type {' or '.join(owners)}")
    return owners[kind]


@cache
def _families() -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group="spmdplan.models")}


def presets() -> list[str]:
    return [name for family in _families() for name in _load(family).presets]


def _family_of(preset: str, family: str | None) -> str:
    families = dict.fromkeys([*_families(), family] if family else _families())
    owners = {name: own for own in families for name in _load(own).presets}
    if preset not in owners:
        longer = [name for name in owners if name.startswith(f"{preset}-")]
        advice = f"did you mean {longer[0]}?" if len(longer) == 1 else suggest(preset, owners)
        raise InputError(f"model.preset = {preset!r} is not known (model.config takes any other model); {advice}")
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
