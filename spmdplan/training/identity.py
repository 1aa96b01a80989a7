"""What makes a run the same run. A checkpoint records this identity, and a resume must match it."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, fields, replace
from typing import Any

from spmdplan.config.load import Config
from spmdplan.config.schema import shown
from spmdplan.errors import InputError

_DATA_KEYS = ("seq_len", "shuffle", "mask_documents", "synthetic", "eval_fraction", "train_on")
_TRAIN_KEYS = ("global_batch", "seed", "z_loss")
_FINGERPRINTED = ("model.pretrained", "data.tokenizer", "data.path")
_DECAY_KEYS = ("optimizer.decay", "optimizer.decay_steps", "optimizer.min_lr")
# Keys that the first checkpoints lack, with the values that their runs had.
_LATER_KEYS = {
    "lora.rank": None,
    "lora.alpha": None,
    "lora.targets": None,
    "optimizer.decay_steps": None,
    "data.train_on": "responses",
    "train.z_loss": 0.0,
}


def identity_of(config: Config, weights: str | None, tokenizer: str | None, tokens: str) -> dict[str, Any]:
    """The last three arguments are fingerprints of the files' content, so the files may move.

    A refusal names the first key that differs, so a likely cause comes before its effect.
    """
    identity = {
        "model.pretrained": weights,
        "model.family": config.model.family,
        **{f"model.{key}": value for key, value in asdict(config.model.sizes).items()},
        "lora.rank": config.lora.rank,
        "lora.alpha": config.lora.rank and config.lora.scale * config.lora.rank,
        "lora.targets": config.lora.targets and sorted(config.lora.targets),
        **{f"optimizer.{key}": value for key, value in config.optimizer},
        **{f"data.{key}": getattr(config.data, key) for key in _DATA_KEYS},
        **{f"train.{key}": getattr(config.train, key) for key in _TRAIN_KEYS},
        "data.end_id": config.data.end_id if config.data.mask_documents else None,
        "data.tokenizer": tokenizer,
        "data.path": tokens,
    }
    return json.loads(json.dumps(identity))  # as a checkpoint gives it back, with lists for tuples


def require_same_run(stored: Mapping[str, Any], wanted: Mapping[str, Any], config: Config) -> None:
    """`wanted` is the identity of `config`. It may have keys that are newer than the checkpoint."""
    free = _DECAY_KEYS if may_change_decay(stored, config) else ()
    known = {**stored, **{key: value for key, value in _LATER_KEYS.items() if key not in stored}}
    _require_equal({key: known[key] for key in (*wanted, *known) if key in known and key not in free}, wanted, config)
    _require_equal(_unset_sizes(stored, config), wanted, config)


def may_change_decay(stored: Mapping[str, Any], config: Config) -> bool:
    """Whether the two schedules differ at most in a last decay. They are then one run, up to where either decays."""
    return {stored.get("optimizer.decay"), config.optimizer.decay} in ({"wsd"}, {"wsd", "constant"})


def _unset_sizes(stored: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """The run's values of the optional model keys that its checkpoint does not list. The run left those unset."""
    sizes = config.model.sizes
    defaults = {field.name: field.default for field in fields(sizes) if field.default is not MISSING}
    keys = {key: own for key, own in defaults.items() if f"model.{key}" not in stored and getattr(sizes, key) != own}
    if not keys:
        return {}
    values = asdict(replace(sizes, **keys).checked(config.data.seq_len))
    return json.loads(json.dumps({f"model.{key}": values[key] for key in keys}))


def _require_equal(stored: Mapping[str, Any], wanted: Mapping[str, Any], config: Config) -> None:
    changed = [key for key, value in stored.items() if wanted.get(key) != value]
    if not changed or changed == ["data.tokenizer"]:  # another tokenizer that gives the same tokens will do
        return
    key, *others = changed
    if key in _FINGERPRINTED:
        problem = f"{key} does not hold what the run in {config.out} was started with"
    else:
        now = "is not set" if wanted.get(key) is None else f"= {shown(wanted[key])}"
        before = "did not set it" if stored[key] is None else f"has {shown(stored[key])}"
        problem = f"{key} {now}, and the run in {config.out} {before}"
    if key == "data.path":
        problem += f" ({stored[key]}; now {wanted[key]})"
        problem += ", or the chat template has changed" if "examples" in stored[key] else ""
    if key.startswith("data."):  # which changes the tokens' fingerprint as well
        others = [other for other in others if other != "data.path"]
    if others:
        problem += f" ({', '.join(others)} too)"
    raise InputError(f"{problem}; put it back to resume, or start anew with --fresh or another train.out")
