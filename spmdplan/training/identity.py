"""What makes a run the same run. A checkpoint records it, and a resume must match it."""

from collections.abc import Mapping
from typing import Any

from spmdplan.config.load import Config
from spmdplan.config.schema import shown
from spmdplan.errors import InputError

_KEYS = {
    "data": ("seq_len", "shuffle", "mask_documents", "synthetic", "eval_fraction"),
    "train": ("global_batch", "seed"),
}


def identity_of(config: Config, weights: str | None, tokenizer: str | None, tokens: str) -> dict[str, Any]:
    """Files count by fingerprints of their content, so they may move. A likely cause comes before its effect."""
    tables = config.tables()
    return {
        "model.pretrained": weights,
        **{f"{table}.{key}": value for table in ("model", "optimizer") for key, value in tables[table].items()},
        **{f"{table}.{key}": tables[table][key] for table, keys in _KEYS.items() for key in keys},
        "data.end_id": config.data.end_id if config.data.mask_documents else None,
        "data.tokenizer": tokenizer,
        "data.path": tokens,
    }


def require_same_run(stored: Mapping[str, Any], wanted: Mapping[str, Any], where: object) -> None:
    """Only the keys that were stored count, so that a later release may add some."""
    changed = [key for key, value in stored.items() if wanted.get(key) != value]
    if changed == ["data.tokenizer"]:  # it has not changed the tokens
        return
    if changed:
        key = changed[0]
        if key in ("model.pretrained", "data.tokenizer", "data.path"):
            what = f"{key} does not hold what the run in {where} was started with"
            what += f" ({stored[key]}; now {wanted[key]})" * (key == "data.path")
        else:
            what = f"{key} = {shown(wanted.get(key))}, and the run in {where} has {shown(stored[key])}"
        rest = [other for other in changed[1:] if other != "data.path" or not key.startswith("data.")]  # its effect
        others = f" ({', '.join(rest)} too)" * bool(rest)
        raise InputError(f"{what}{others}; put it back to resume, or start anew with --fresh or another train.out")
