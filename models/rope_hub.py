"""Rotary embeddings in config.json: `rope_theta` and `rope_scaling` in transformers 4, and `rope_parameters` in 5."""

from collections.abc import Mapping
from typing import Any

from spmdplan import InputError
from spmdplan.nn import HubFormat

_ORIGINAL = "original_max_position_embeddings"
_NEEDED = {
    "default": {},
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_low_frequency_factor": "low_freq_factor",
        "rope_high_frequency_factor": "high_freq_factor",
        "rope_original_length": _ORIGINAL,
    },
    "yarn": {"rope_factor": "factor", "rope_original_length": _ORIGINAL},
}
_OF_YARN = {f"rope_{key}": key for key in ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim")}


def table_at(config: Mapping[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := config.get(key) or {}, Mapping):
        raise InputError(f"{key} = {table!r} must be an object, or null")
    return dict(table)


def rope_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    parameters = table_at(config, "rope_parameters")
    rope = table_at(config, "rope_scaling") or parameters
    if nested := [key for key, value in rope.items() if isinstance(value, Mapping)]:
        raise InputError(f"a rope of its own for {nested[0]} is not supported")
    kind = rope["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    supported = {"partial_rotary_factor": (1,), "rope_interleaved": (False,), "truncate": (True,)}
    HubFormat.require({**config, **parameters, **rope}, rope_type=tuple(_NEEDED), **supported)
    sizes = {"rope_theta": rope.get("rope_theta", parameters.get("rope_theta", config.get("rope_theta")))}
    if kind == "default":
        return sizes
    length = config.get("max_position_embeddings")
    rope[_ORIGINAL] = config.get(_ORIGINAL) or rope.get(_ORIGINAL) or length
    if kind == "yarn":
        if "factor" in rope and rope["factor"] is None and isinstance(length, int) and isinstance(rope[_ORIGINAL], int):
            rope["factor"] = length / rope[_ORIGINAL]
        sizes |= {ours: rope[theirs] for ours, theirs in _OF_YARN.items() if rope.get(theirs)}
    if missing := [key for key in _NEEDED[kind].values() if rope.get(key) is None]:
        raise InputError(f"its {kind} rope scaling has no {missing[0]}")
    return sizes | {"rope_type": kind} | {ours: rope[theirs] for ours, theirs in _NEEDED[kind].items()}


def rope_config(sizes: Any, seq_len: int) -> dict[str, Any]:
    """Both spellings, and the length that the rope allows."""
    theta = {"rope_theta": sizes.rope_theta}
    if sizes.rope_factor == 1 and sizes.rotary_scale == 1:
        plain = theta | {"rope_type": "default"}
        return theta | {"rope_scaling": None, "rope_parameters": plain, "max_position_embeddings": seq_len}
    keys = _NEEDED[sizes.rope_type] | (_OF_YARN if sizes.rope_type == "yarn" else {})
    rope = {theirs: getattr(sizes, ours) for ours, theirs in keys.items() if getattr(sizes, ours) is not None}
    rope |= theta | {"rope_type": sizes.rope_type} | ({} if sizes.rope_type == "llama3" else {"type": sizes.rope_type})
    length = max(seq_len, int(rope.get(_ORIGINAL, 0) * sizes.rope_factor))
    return theta | {"rope_scaling": rope, "rope_parameters": rope, "max_position_embeddings": length}
