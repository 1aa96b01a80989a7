"""Makes a planned run small enough to verify on one host, and keeps what could make its layout go wrong.

Head counts and the patterns of layers stay. Every other size keeps its remainder by the mesh axes, so what was
padded still is.
"""

import math
from dataclasses import asdict, replace
from typing import NamedTuple

from spmdplan.config.load import Config
from spmdplan.config.schema import Pins
from spmdplan.layout.axes import LENGTH, MESH_AXES, axes_that_split
from spmdplan.layout.layout import Layout
from spmdplan.layout.remat_layers import remat_places
from spmdplan.layout.rules import divisors, ways
from spmdplan.layout.strategy import Strategy
from spmdplan.nn.stacks import Kinds, runs_of

MAX_DEVICES = 32
_MAX_PARAMETERS = 10**7
_MAX_TOKENS = 2**13
_MAX_SCORES = 2**26  # the reference holds every layer's attention scores
_RULE_AXES = axes_that_split(None)  # the planner picks the names that these split
_SEQ_LEN = 160  # more than one block of the blockwise kernel


class _Stack(NamedTuple):
    layers: int
    blocks: int


def shrink(config: Config, layout: Layout, parameters: int) -> tuple[Config, list[str]]:
    """The config with its whole layout pinned, on at most its cluster's devices, and a line for each change."""
    sizes, data, strategy = config.model.sizes, config.data, layout.strategy
    train = config.train.model_copy(update={"gradient_dtype": "fp32"})  # rounding would hide a fault
    small = _fewer_devices(strategy, config.cluster.devices or MAX_DEVICES)
    tokens = train.global_batch * data.seq_len
    scores = tokens * data.seq_len * sizes.heads * sizes.layers
    if tokens > _MAX_TOKENS or scores > _MAX_SCORES or parameters > _MAX_PARAMETERS:
        small = replace(
            small, microbatches=min(small.microbatches, 2 * small.pp), virtual_stages=min(small.virtual_stages, 2)
        )
        rows = small.row_ways * small.microbatches * layout.block_parts
        length_ways = ways((*axes_that_split(LENGTH), *_RULE_AXES), small.sizes)
        length = _reduced(data.seq_len, min(_SEQ_LEN, max(16, _MAX_TOKENS // rows)), length_ways)
        train = train.model_copy(update={"global_batch": rows})
        sizes = sizes.for_shorter_rows(length / data.seq_len)
        data = data.model_copy(update={"seq_len": length})
        places = small.pp * small.chunks
        depth = 1 + _is_partial(strategy) + layout.adds_in_matmuls  # which takes a loop of two layers or more
        runs = [
            run.pattern * _reduced(run.repeats, max(2, places * depth), places) for run in runs_of(sizes.layer_kinds)
        ]
        sizes = sizes.with_layer_kinds(sum(runs, ()))
        if _is_partial(strategy):
            count = _remat_layers(strategy, config.model.sizes.layer_kinds, small, sizes.layer_kinds)
            small = replace(small, remat_layers=count)
        elif strategy.remat_layers:
            small = replace(small, remat_layers=None)
    if parameters > _MAX_PARAMETERS:  # a pinned rule can give any size any of the axes
        sizes = sizes.narrowed(
            lambda size, target, multiple=1: _reduced(size, target, math.lcm(small.devices, multiple))
        )

    small = replace(small, stage_layers=None)
    pins = Pins(**small.to_dict(), rules=config.parallel.rules)
    result = replace(config, model=replace(config.model, sizes=sizes), data=data, train=train, parallel=pins)
    result = replace(result, cluster=config.cluster.model_copy(update={"devices": small.devices}))
    before, after = _settings(config, replace(strategy, stage_layers=None)), _settings(result, small)
    return result, [
        f"{key} from {before[key]} to {value}" for key, value in after.items() if value not in (None, before[key])
    ]


def _settings(config: Config, strategy: Strategy) -> dict[str, object]:
    sizes = asdict(config.model.sizes) | {"head_dim": config.model.sizes.head_size}
    return {
        **{f"model.{key}": value for key, value in sizes.items()},
        "data.seq_len": config.data.seq_len,
        "train.global_batch": config.train.global_batch,
        "train.gradient_dtype": config.train.gradient_dtype,
        **{f"parallel.{key}": value for key, value in strategy.to_dict().items()},
    }


def _is_partial(strategy: Strategy) -> bool:
    return 0 < (strategy.remat_layers or 0) < (strategy.stage_layers or 0)


def _remat_layers(strategy: Strategy, kinds: Kinds, small: Strategy, small_kinds: Kinds) -> int:
    """A count under which all, some or none of each stack follow remat, as in the large run."""
    large, few = ([_Stack(run.repeats, len(run.pattern)) for run in runs_of(own)] for own in (kinds, small_kinds))
    depths, small_depths = (
        remat_places(replace(own, remat_layers=None), of) for own, of in ((strategy, large), (small, few))
    )
    return small.chunks * sum(
        stack.blocks * (small_depth if places == depth else min(places, 1))
        for stack, places, depth, small_depth in zip(few, remat_places(strategy, large), depths, small_depths)
    )


def _reduced(size: int, target: int, modulus: int) -> int:
    """The least size from `target` up with the same remainder, if that is smaller."""
    return min(size, target + (size - target) % modulus)


def _fewer_devices(strategy: Strategy, most: int) -> Strategy:
    """Cuts the largest axis again and again, and keeps every axis above 1 for as long as it can.

    An axis that splits the model's own dimensions goes last, since its size decides what is padded.
    """

    def urgency(axis: str) -> tuple[bool, bool, bool, int]:
        size = strategy.sizes[axis]
        return size > 2, size > 1, axis not in _RULE_AXES, size

    while strategy.devices > most:
        axis = max(MESH_AXES, key=urgency)
        size = strategy.sizes[axis]
        smaller = max(divisors(size)[-2], 2) if size > 2 else 1
        strategy = strategy.changed(**{axis: smaller})
    if strategy.chunks > 1 and strategy.microbatches % strategy.pp:
        return replace(strategy, microbatches=2 * strategy.pp)
    return strategy
