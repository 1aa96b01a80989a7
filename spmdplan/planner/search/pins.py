"""Checks the pins of `[parallel]` against the model and the cluster, and says what would work."""

import math
from collections.abc import Sequence
from typing import Any

from spmdplan.config.schema import Pins
from spmdplan.errors import InputError, nearest_values, suggest
from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import (
    BATCH,
    COMPUTE_AXES,
    EXPERT_AXES,
    EXPERTS,
    GATHER_AXES,
    LAYERS,
    LENGTH,
    MESH_AXES,
    axes_that_split,
)
from spmdplan.layout.rules import divisors
from spmdplan.layout.strategy import ACTIVATION_OFFLOADS
from spmdplan.planner.cost.placement import dimensions_of


def checked_pins(graph: Graph, devices: int, pins: Pins) -> Pins:
    """The pins, with those that the pinned rules imply."""
    pins = _with_implied(graph, pins)
    _check_model(graph, pins)
    _check_devices(devices, pins, graph.usable(MESH_AXES))
    return pins


def _with_implied(graph: Graph, pins: Pins) -> Pins:
    """Checks the pinned rules. One on the batch, the length or the layers is a statement about mesh axes."""
    stacks = {dimensions_of(graph, path)[0] for path in graph.objective.stacked}
    known = {BATCH, *(name for path in graph.parameters for name in dimensions_of(graph, path))}
    if graph.lengths:
        known.add(LENGTH)
    in_block = {name for path in graph.objective.stacked for name in dimensions_of(graph, path)}
    in_block.update(name for leaf in graph.stream for name in leaf.names if name)
    implied: dict[str, tuple[Any, str]] = {}
    for name, axes in pins.rules.items():
        key = f"parallel.rules.{name}"
        if name not in known:
            raise InputError(f"{key} names no logical axis of this model; {suggest(name, sorted(known))}")
        own = axes_that_split(LAYERS if name in stacks else name)
        by_rules = axes_that_split(None)
        if name == EXPERTS and graph.experts.counts:
            own, allowed = EXPERT_AXES, EXPERT_AXES + by_rules + GATHER_AXES
        elif own:
            allowed = own + by_rules if name == LENGTH else own
        else:
            allowed = (by_rules if name in in_block else COMPUTE_AXES) + GATHER_AXES
        if not set(axes) <= set(allowed):
            raise InputError(f"{key} = {list(axes)} cannot be run; use {', '.join(graph.usable(allowed))} or []")
        implied |= {axis: (1, key) for axis in own if axis not in axes}
        if name == LENGTH:
            implied["sequence_parallel"] = any(axis in by_rules for axis in axes), key
    if graph.experts.counts and "tp" in pins.rules.get(EXPERTS, ()):  # whole experts need tokens of their own
        is_split, other = implied.setdefault("sequence_parallel", (True, f"parallel.rules.{EXPERTS}"))
        if not is_split:
            raise InputError(f"parallel.rules.{EXPERTS} takes tp only if {other} does too")
    for field, (value, key) in implied.items():
        if getattr(pins, field) not in (None, value):
            raise InputError(f"{key} contradicts parallel.{field}; remove one of them")
    return pins.model_copy(update={field: value for field, (value, _) in implied.items()})


def _check_model(graph: Graph, pins: Pins) -> None:
    needs_stages = (
        f"needs the model's embedding, block and head, and they were not found: {graph.objective.doubt}. "
        "To name them, pass `stages` to parallelize"
    )
    if not graph.objective.stacks and (pins.pp or 1) > 1:
        raise InputError(f"parallel.pp = {pins.pp}: a pipeline {needs_stages}")
    if (pins.pp or 1) > 1 and graph.layers_draw_with_rbg:
        raise InputError(
            f"parallel.pp = {pins.pp}: the layers draw from rbg keys, and in a pipeline every stage would draw from "
            "the first stage's; use JAX's default keys"
        )
    if not graph.objective.stacks and pins.remat not in (None, "none"):
        raise InputError(f"parallel.remat = {pins.remat!r} {needs_stages}")
    if not graph.objective.stacks and pins.offload in ACTIVATION_OFFLOADS:
        raise InputError(f"parallel.offload = {pins.offload!r} {needs_stages}")
    if pins.sequence_parallel and pins.tp != 1 and not (graph.names_length or graph.may_split_sequence):
        raise InputError(
            "parallel.sequence_parallel needs layers that repeat and hand a sequence of tokens on, "
            "or activations that spmdplan.nn.named gives a `length`"
        )
    if (pins.ep or 1) > 1 and graph.ep_refusal:
        raise InputError(f"parallel.ep = {pins.ep} shares out experts, and {graph.ep_refusal}; use 1")
    if pins.cp and pins.cp > 1:
        if reason := graph.cuts.refusal(LENGTH, pins.cp):
            raise InputError(f"parallel.cp = {pins.cp} cannot split this model's rows: {reason}")
        if length := next((length for length in graph.lengths if length % pins.cp), None):
            working = multiples_near(length, [pins.cp])
            raise InputError(f"data.seq_len = {length} does not divide by parallel.cp = {pins.cp}; use {working}")
    if (pins.virtual_stages or 1) > 1 and pins.pp != 1 and graph.objective.stacks and not graph.may_interleave:
        raise InputError(
            f"parallel.virtual_stages = {pins.virtual_stages} reorders the stack of layers, and this optimizer's "
            "update depends on the stack's order or depth; use 1"
        )


def _check_devices(count: int, pins: Pins, usable: Sequence[str]) -> None:
    pinned = {axis: size for axis, size in pins.sizes.items() if axis in usable}
    product, is_whole = math.prod(pinned.values()), len(pinned) == len(usable)
    if product == count or (count % product == 0 and not is_whole):
        return
    fixes = []
    for axis, size in pinned.items():
        room, spare = divmod(count, product // size)
        if not spare and (size > 1 or product < count):
            fixes.append(f"parallel.{axis} = {nearest_values(size, [room] if is_whole else divisors(room))}")
    shown = " x ".join(f"parallel.{axis} = {size}" for axis, size in pinned.items())
    devices = product if is_whole else multiples_near(count, [product])
    raise InputError(
        f"{shown} needs {'' if is_whole else 'a multiple of '}{product} devices, but cluster.devices = "
        f"{count}; use {', or '.join([*fixes[:3], f'cluster.devices = {devices}'])}"
    )


def multiples_near(value: int, units: Sequence[int]) -> str:
    return nearest_values(value, [n * unit for unit in units for n in (value // unit, value // unit + 1) if n])
