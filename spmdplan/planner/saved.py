"""A saved plan: the few entries of a plan's document that say how to run it, and for what it was made."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmdplan.config.schema import Pins, read_table, shown
from spmdplan.data.text import decode
from spmdplan.errors import InputError
from spmdplan.layout.axes import MESH_AXES, Axes
from spmdplan.layout.strategy import Strategy

FORMAT = 1
_KEPT = ("format", "model", "cluster", "layout", "mesh_order", "pinned_rules")
_MAX_BYTES = 2**24
_KEYS = {"mask_documents": "data", "seq_len": "data", "global_batch": "train", "precision": "train", "family": "model"}


def save(document: Mapping[str, Any], path: Path) -> None:
    """Replaces an earlier plan, and no other file."""
    if path.is_file() and path.stat().st_size:
        try:
            SavedPlan.read(path)
        except InputError:
            raise InputError(f"{path} exists and is not a plan; give another name") from None
    entries = {key: document[key] for key in _KEPT} | {"specs": _specs(document)}
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


@dataclass(frozen=True)
class SavedPlan:
    path: Path
    pins: Pins
    mesh_order: Axes
    made_for: dict[str, Any]
    specs: dict[str, Any]

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> "SavedPlan":
        """Takes a saved plan, or a plan's whole document."""
        path = Path(source).expanduser()
        try:
            with path.open("rb") as file:
                text = decode(file.read(_MAX_BYTES), str(path))
        except OSError as error:
            raise InputError(f"cannot read the plan {path}: {error.strerror}") from None
        try:
            document = json.loads(text)
            if document["format"] != FORMAT:
                raise InputError(f"its format is {shown(document['format'])}, and this spmdplan reads only {FORMAT}")
            layout = {key: document["layout"][key] for key in Strategy().to_dict()}
            pins = read_table("layout", Pins, document["layout"] | layout | {"rules": document["pinned_rules"]})
            if sorted(order := tuple(document["mesh_order"])) != sorted(MESH_AXES):
                raise InputError(f"mesh_order must name each of {', '.join(MESH_AXES)} once")
            return cls(path, pins, order, _subject(document), dict(document.get("specs") or _specs(document)))
        except InputError as error:
            raise InputError(f"the plan {path} cannot be used: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InputError(f"{path} is not a whole plan; `spmdplan plan --save` writes one") from None

    def require_subject(self, model: Mapping[str, Any], cluster: Mapping[str, Any]) -> None:
        here = _subject({"model": model, "cluster": cluster})
        # An edited copy of the file will do, since a copy of an earlier release's now counts as one.
        if here["cluster.device"].startswith(f"{self.made_for['cluster.device']} ("):
            here["cluster.device"] = self.made_for["cluster.device"]
        # A key that the plan lacks came with a later release, whose default for it keeps the old meaning.
        changed = [key for key, value in self.made_for.items() if here.get(key) != value]
        if changed:
            differences = (f"{key} = {shown(self.made_for[key])}, not {shown(here.get(key))}" for key in changed[:3])
            raise InputError(f"the plan {self.path} was made for {'; '.join(differences)}; plan again for this config")

    def require_specs(self, document: Mapping[str, Any]) -> None:
        here = _specs(document)
        if changed := [path for path in {**here, **self.specs} if here.get(path) != self.specs.get(path)]:
            raise InputError(
                f"the plan {self.path} splits {changed[0]} otherwise than its layout and rules do; "
                "to change a plan, pin the change in [parallel] and save it again"
            )


def _specs(document: Mapping[str, Any]) -> dict[str, Any]:
    return {path: own["spec"] for path, own in document["shardings"].items()}


def _subject(document: Mapping[str, Any]) -> dict[str, Any]:
    """What a plan was made for, by config key."""
    model, cluster = document["model"] or {}, document["cluster"]
    subject = {f"{table}.{key}": model.get(key) for key, table in reversed(_KEYS.items())}
    subject |= {f"model.{key}": value for key, value in model.get("sizes", {}).items()}
    return subject | {f"cluster.{key}": cluster[key] for key in ("device", "devices", "devices_per_node")}
