"""Places each parameter: the rules give its compute spec, then FSDP and ZeRO each pick a dimension."""

import math
from collections.abc import Mapping
from functools import partial

from spmdplan.graph.trace import Graph
from spmdplan.layout.axes import COMPUTE_AXES, GATHER_AXES, LAYERS, Axes, axes_that_split
from spmdplan.layout.route import Placement, expert_axes_of
from spmdplan.layout.rules import Rules, Shape, Spec, ceil_div, local_shape, ways
from spmdplan.layout.strategy import Strategy

UNNAMED = "unit"  # stands for a dimension of size 1 that the model gave no name
_EFFICIENT_RUN = 128  # a piece at least this long fills an accelerator's vector lanes
_TINY = 1024  # entries of a parameter, or of one layer of it: so few are kept whole sooner than padded


def dimensions_of(graph: Graph, path: str) -> tuple[str, ...]:
    """A parameter's logical names, with those of size 1, which completion leaves out."""
    declared = graph.objective.names.get(path, (LAYERS,) if path in graph.objective.stacked else ())
    names = graph.parameters[path].names
    return tuple(name or (declared[i] if i < len(declared) else None) or UNNAMED for i, name in enumerate(names))


def is_tiny(shape: Shape, stacked: bool = False) -> bool:
    return math.prod(shape[1:] if stacked else shape) <= _TINY


def place(graph: Graph, path: str, rules: Rules, pinned: Mapping[str, Axes], strategy: Strategy) -> Placement:
    tensor, stacked = graph.parameters[path], path in graph.objective.stacked
    by_stage: Spec = (strategy.active(axes_that_split(LAYERS)),) if stacked else ()
    compute = by_stage + rules.spec(tensor.names[len(by_stage) :])
    # A pinned name is split by its pin's axes and no others.
    indices = [index for index in range(len(by_stage), len(compute)) if tensor.names[index]]
    free = [index for index in indices if tensor.names[index] not in pinned]
    asked = [index for index in indices if set(GATHER_AXES) & set(pinned.get(tensor.names[index] or "", ()))]

    gathered = strategy.active(GATHER_AXES)
    split = partial(_split, tensor.shape, free, strategy, may_pad=not is_tiny(tensor.shape, stacked))
    held = _with(compute, asked[0], gathered) if asked else split(compute, gathered)
    trained = path not in graph.objective.frozen
    own = expert_axes_of(compute)
    stored = split(held, tuple(axis for axis in strategy.zero_axes if axis not in own) if trained else ())
    dimensions, compute_dtype = dimensions_of(graph, path), graph.compute_dtypes[path][0]
    # A GPU gathers only along an array's outermost dimension.
    is_transposed = graph.chip.platform == "gpu" and stacked and held[2:] != compute[2:]
    specs, dtypes = (compute, held, stored), (tensor.dtype, compute_dtype)
    on_host = strategy.offloads_state and trained and bool(tensor.shape)
    flags = stacked, trained, is_transposed, on_host, path in graph.scaled
    return Placement(dimensions, tensor.shape, *specs, *dtypes, *flags)


def _split(shape: Shape, indices: list[int], strategy: Strategy, spec: Spec, axes: Axes, may_pad: bool) -> Spec:
    """Adds the axes to the dimension that they pad least.

    A dimension that is already split takes them only without padding, or its new pieces would not line up with the old.
    """
    if not axes:
        return spec
    pieces, count = local_shape(shape, spec, strategy.sizes), ways(axes, strategy.sizes)

    def badness(index: int) -> tuple[float, bool, int, bool]:
        piece = ceil_div(pieces[index], count)
        return (
            piece * count / pieces[index],
            any(axis in COMPUTE_AXES for axis in spec[index]),
            -min(piece, _EFFICIENT_RUN),
            bool(piece % _EFFICIENT_RUN),  # the TPU scatters only whole tiles, and otherwise reduces the whole gradient
        )

    options = [index for index in indices if (may_pad and not spec[index]) or pieces[index] % count == 0]
    return _with(spec, min(options, key=badness), axes) if options else spec


def _with(spec: Spec, index: int, axes: Axes) -> Spec:
    return (*spec[:index], spec[index] + axes, *spec[index + 1 :])
