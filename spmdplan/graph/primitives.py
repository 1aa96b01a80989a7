"""What each JAX primitive does to dimensions."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from spmdplan.graph.ops import Kind, Labels, Op, Tensor
from spmdplan.layout.rules import Shape
from spmdplan.passes.jaxprs import ELEMENTWISE

Params = Mapping[str, Any]
Rule = Callable[[Op, Params], None]

_VIEWS = "copy copy_p name reduce_precision stop_gradient sharding_constraint random_wrap random_unwrap random_clone"
_RULES: dict[str, tuple[Kind, Rule]] = {}
_UNKNOWN: tuple[Kind, None] = "move", None


def describe(primitive: str, params: Params, inputs: list[Tensor], outputs: list[Tensor], count: int) -> Op:
    """An operation that is not known needs all its tensors whole: that is always right, and never cheap."""
    kind, rule = _RULES.get(primitive, _UNKNOWN)
    labels: list[Labels] = [(None,) * len(tensor.shape) for tensor in inputs + outputs]
    op = Op(primitive, kind, inputs, outputs, labels, count=count, understood=rule is not None, params=params)
    if rule is not None:
        rule(op, params)
    return op


def _rule(kind: Kind, primitives: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives.split(), (kind, rule)))
        return rule

    return register


def _by_index(tensor: Tensor) -> Labels:
    return tuple(range(len(tensor.shape)))


@_rule("map", "optimization_barrier")
def _side_by_side(op: Op, params: Params) -> None:
    own: list[Labels] = [tuple((at, index) for index in _by_index(tensor)) for at, tensor in enumerate(op.inputs)]
    op.labels = own + own


@_rule("view", _VIEWS)
@_rule("map", " ".join(ELEMENTWISE))
def _elementwise(op: Op, params: Params) -> None:
    op.labels = [_by_index(tensor) for tensor in op.inputs + op.outputs]
    op.mark = params["name"] if op.primitive == "name" else ""


@_rule("map", "iota random_bits random_split")
def _generated(op: Op, params: Params) -> None:
    _elementwise(op, params)
    new = [params["dimension"]] if op.primitive == "iota" else op.labels[-1][len(op.labels[0]) :]
    op.positional = frozenset(new)


@_rule("map", "broadcast_in_dim")
def _broadcast(op: Op, params: Params) -> None:
    op.labels[0], op.labels[-1] = tuple(params["broadcast_dimensions"]), _by_index(op.outputs[0])


@_rule("view", "transpose")
def _transpose(op: Op, params: Params) -> None:
    op.labels = [_by_index(op.inputs[0]), tuple(params["permutation"])]


@_rule("view", "reshape squeeze")
def _reshape(op: Op, params: Params) -> None:
    """Where dimensions merge or part, a split of the outermost carries over. The others must be whole."""

    def starts(shape: Shape) -> list[int | None]:
        return [math.prod(shape[:index]) if size > 1 else None for index, size in enumerate(shape)]

    before, after = starts(op.inputs[0].shape), starts(op.outputs[0].shape)
    if params.get("dimensions") is None or op.primitive == "squeeze":
        shared = set(before) & set(after)
        op.labels[0], op.labels[-1] = (tuple(s if s in shared else None for s in side) for side in (before, after))


@_rule("reduce", "reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax argmin")
def _reduce(op: Op, params: Params) -> None:
    labels = _by_index(op.inputs[0])
    op.labels = [labels, tuple(label for label in labels if label not in params["axes"])]


@_rule("move", "cumsum cumprod cummax cummin cumlogsumexp sort rev")
def _along(op: Op, params: Params) -> None:
    _elementwise(op, params)
    op.whole = frozenset(params.get("dimensions") or [params.get("axis", params.get("dimension"))])


@_rule("map", "tile")
def _tile(op: Op, params: Params) -> None:
    """To tile a dimension of size 1 is to broadcast it."""
    pairs = enumerate(zip(op.inputs[0].shape, op.outputs[0].shape))
    op.labels = [tuple(index if before in (1, after) else None for index, (before, after) in pairs)] * 2


@_rule("map", "slice dynamic_slice pad concatenate split")
@_rule(
    "move",
    "dynamic_update_slice top_k reduce_window_sum reduce_window_max reduce_window_min select_and_scatter_add "
    "select_and_gather_add",
)
def _resize(op: Op, params: Params) -> None:
    """The dimensions that it leaves alone are tied."""
    tensors = op.inputs + op.outputs
    shapes = [tensor.shape for tensor in tensors if tensor.shape]
    touched = {index for index, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
    touched |= {index for index, edges in enumerate(params.get("padding_config", ())) if any(edges)}
    touched |= {index for index, size in enumerate(params.get("window_dimensions", ())) if size > 1}
    touched |= {index for index, edges in enumerate(params.get("padding", ())) if any(edges)}
    if op.primitive == "top_k":
        touched.add(params.get("axis", -1) % len(shapes[0]))
    op.labels = [tuple(None if index in touched else index for index in _by_index(tensor)) for tensor in tensors]


@_rule("map", "stack unstack")
def _stack(op: Op, params: Params) -> None:
    rank, axis = min(len(tensor.shape) for tensor in op.inputs + op.outputs), params["axis"]
    stacked = (*range(axis), None, *range(axis, rank))
    op.labels = [stacked if len(tensor.shape) > rank else _by_index(tensor) for tensor in op.inputs + op.outputs]


@_rule("matmul", "dot_general")
def _dot(op: Op, params: Params) -> None:
    (left_inner, right_inner), (left_batch, right_batch) = params["dimension_numbers"]
    shared = dict(zip((*right_inner, *right_batch), (*left_inner, *left_batch)))
    left = _by_index(op.inputs[0])
    right = tuple(shared.get(index, ("right", index)) for index in range(len(op.inputs[1].shape)))
    free = (label for label in left + right if label not in shared.values())
    op.labels = [left, right, (*left_batch, *free)]


@_rule("matmul", "conv_general_dilated")
def _convolution(op: Op, params: Params) -> None:
    def labels(order: tuple[int, ...], first: str | None, second: str | None) -> Labels:
        return tuple({order[0]: first, order[1]: second}.get(index) for index in range(len(order)))

    image, weight, result = params["dimension_numbers"]
    batch = "batch" if params["batch_group_count"] == 1 else None
    inner = "inner" if params["feature_group_count"] == 1 else None
    op.labels = [labels(image, batch, inner), labels(weight, "outer", inner), labels(result, batch, "outer")]
    op.whole = frozenset() if batch and inner else frozenset(["outer"])
    shape = op.inputs[1].shape
    op.window = math.prod(shape) // shape[weight[0]] // (shape[weight[1]] if inner else 1)


def _indexed(operand: Tensor, indices: Tensor, slices: Tensor, numbers: Any) -> tuple[Labels, Labels, Labels]:
    """The labels of a gather's operand, indices and result, which are also a scatter's and its updates'."""
    window_dims, collapsed, _, operand_batch, index_batch = numbers
    index_labels: list[Hashable | None] = [("index", index) for index in range(len(indices.shape) - 1)]
    labels: list[Hashable | None] = list(_by_index(operand))
    for dimension, index in zip(operand_batch, index_batch):
        labels[dimension] = index_labels[index]
    windows = [index for index in range(len(labels)) if index not in (*collapsed, *operand_batch)]
    for dimension, window in zip(windows, window_dims):
        if operand.shape[dimension] != slices.shape[window]:
            labels[dimension] = None
    of_window, of_index = iter(windows), iter(index_labels)
    sliced = tuple(labels[next(of_window)] if i in window_dims else next(of_index) for i in range(len(slices.shape)))
    return tuple(labels), (*index_labels, None), sliced


@_rule("move", "gather")
def _gather(op: Op, params: Params) -> None:
    op.labels = list(_indexed(op.inputs[0], op.inputs[1], op.outputs[0], params["dimension_numbers"]))


@_rule("move", "scatter scatter-add scatter_add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(op: Op, params: Params) -> None:
    labels = _indexed(op.inputs[0], op.inputs[1], op.inputs[2], params["dimension_numbers"])
    op.labels = [*labels, labels[0]]
    op.positional = frozenset(labels[0]) - frozenset(labels[2])
    if "add" not in op.primitive:  # only sums can be made in parts
        op.whole = frozenset(labels[2]) - frozenset(labels[0])


@_rule("kernel", "spmdplan_kernel")
def _declared(op: Op, params: Params) -> None:
    kernel = op.kernel = params["kernel"]
    inputs, outputs = (side.split(",") for side in kernel.signature.split("->"))
    op.labels = [tuple(letters) for letters in inputs[: len(op.inputs)] + outputs]
    op.whole = frozenset(kernel.whole)
