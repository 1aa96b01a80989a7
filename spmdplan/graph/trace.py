"""Traces an objective's loss and gradient on abstract shapes. Nothing is allocated or compiled."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.errors import InputError
from spmdplan.graph.complete import Classes
from spmdplan.graph.cuts import Cuts
from spmdplan.graph.flatten import flatten, needed, tensor_of
from spmdplan.graph.linearity import zeros_of
from spmdplan.graph.ops import Op, Segment, Tensor
from spmdplan.graph.outline import Parts
from spmdplan.layout.axes import BATCH, LAYERS, LENGTH
from spmdplan.layout.cluster import Chip
from spmdplan.layout.strategy import Remat
from spmdplan.model.keys import row_keys
from spmdplan.model.loss import as_weighted
from spmdplan.model.objective import Objective, Weights
from spmdplan.model.tree import abstract_key
from spmdplan.ops.declared import Attention
from spmdplan.ops.modes import Planning, use_mode
from spmdplan.ops.names import names_in
from spmdplan.ops.remat import checkpointed

_TURN = "spmdplan.backward"  # marks where the backward pass starts

Part = Callable[[Weights, Any, Any, Any], Any]  # of the weights, the stream, the batch and the keys


class Graph:
    """The whole batch's program. A block is traced once for each remat policy, so depth costs nothing."""

    def __init__(self, objective: Objective, chip: Chip, remat: Remat = "none") -> None:
        self.objective, self.chip, self._first_remat = objective, chip, remat
        self._classes = Classes()
        self.parameters = {path: tensor_of(shape) for path, shape in objective.shapes.items()}
        self.carried_bytes = sum(math.prod(t.shape) * t.itemsize for t in map(tensor_of, objective.carried.values()))
        self.batch = [tensor_of(leaf) for leaf in jax.tree.leaves(objective.batch)]
        for path, tensor in self.parameters.items():
            stack = (LAYERS,) if path in objective.stacked else ()
            self._classes.give(tensor, objective.names.get(path, stack), f"parameter {path}")
        for tensor in self.batch:
            self._classes.give(tensor, (BATCH,), "the batch")

        self._outer = {path: shape for path, shape in objective.shapes.items() if path not in objective.stacked}
        self._blocks: dict[Remat, Segment] = {}
        self._keys: Any  # with no stages: the key, and the arrays that are carried
        self._stream: jax.ShapeDtypeStruct | None = None
        self.stream: Tensor | None = None
        self.embed: Segment | None = None
        if objective.stages is None:
            self._keys = abstract_key(), objective.carried
            self.head = self._add(self._trace_loss(objective.batch, None))
        else:
            self._keys = jax.eval_shape(lambda key: row_keys(key, objective.rows), abstract_key())
            embed = checkpointed(lambda weights, _, batch, keys: objective.embed(weights, batch, keys), "full")
            self.embed = self._trace("embedding", embed, self._outer, None, objective.batch)
            self.stream = self.embed.streams[0]
            self._stream = jax.ShapeDtypeStruct(self.stream.shape, self.stream.dtype)
            self._classes.give(self.stream, (BATCH,), "the stream")
            self._add(self.embed)
            self._blocks[remat] = self._add(self._trace_block(remat))
            self.head = self._add(self._trace_loss(objective.batch, self._stream))
        self._classes.finish()
        # Enough for all questions about the forward pass, which no remat policy changes.
        self.segments = [segment for segment in (self.embed, self._blocks.get(remat), self.head) if segment]
        self.cuts = Cuts(objective, self.segments, self._segments_of_part)
        self._refuse_hidden_state()

    def block(self, remat: Remat) -> Segment:
        if remat not in self._blocks:
            self._blocks[remat] = self._add(self._trace_block(remat))
            self._classes.finish()
        return self._blocks[remat]

    @property
    def attentions(self) -> dict[str, Attention]:
        """The model's attention kernels, by the names that people see."""
        kernels = (op.kernel for segment in self.segments for op in segment.forward if op.kernel)
        return {kernel.name: kernel.attention for kernel in kernels if kernel.attention}

    @cached_property
    def lengths(self) -> list[int]:
        """Of each leaf of the batch that has a `length`."""
        return [size for t in self.batch for name, size in zip(t.names, t.shape) if name == LENGTH]

    @cached_property
    def names_length(self) -> bool:
        """Whether the body's activations are named along `length`. A parameter's name alone constrains none of them."""
        body = self.segments[1] if self.stream else self.head
        return any(LENGTH in (names_in(op.mark) or ()) for op in body.forward)

    @cached_property
    def unreached(self) -> list[str]:
        """The trained parameters on which the loss does not depend."""
        reached = {path for segment in self.segments if segment is not self.head for path in segment.weights}
        read = {tensor for op in needed(self.head.forward, self.head.loss) for tensor in op.inputs}
        reached |= {path for path, tensor in self.head.weights.items() if tensor in read}
        return [path for path in self.objective.trained if path not in reached]

    def _refuse_hidden_state(self) -> None:
        """Such as the second of Haiku's `(params, state)`: the optimizer would decay it, and its updates be lost."""
        returned = {tensor.shape for tensor in self.head.aux}
        for path in self.unreached if self.head.aux else ():
            if path in self.head.weights and self.parameters[path].shape in returned - {()}:
                raise InputError(
                    f"{path} looks like state, since only aux depends on it, and yet it would be trained. Have init "
                    'return {"params": ..., "state": {...}}, and return the new {"state": {...}} as aux'
                )

    @property
    def block_reads(self) -> tuple[str, ...]:
        """The leaves of the batch that the block uses."""
        if self.stream is None:
            return ()
        block, leaves = self.segments[1], jax.tree.leaves_with_path(self.objective.batch)
        read = {tensor for op in block.forward for tensor in op.inputs}
        return tuple(jax.tree_util.keystr(path, simple=True) for (path, _), t in zip(leaves, block.batch) if t in read)

    def resized(self, size: Callable[[str | None, int], int]) -> "Graph | None":
        """The same model on another batch, if it takes that. `size` is given each dimension's name and old size."""
        leaves = (
            jax.ShapeDtypeStruct(list(map(size, tensor.names, tensor.shape)), leaf.dtype)
            for tensor, leaf in zip(self.batch, jax.tree.leaves(self.objective.batch))
        )
        try:
            return Graph(self.objective.with_batch(leaves), self.chip, self._first_remat)
        except Exception:  # whatever the user's model raises
            return None

    def _segments_of_part(self, parts: Parts) -> list[Segment] | None:
        part = self.resized(lambda name, size: size // parts.get(name or "", 1))
        return part.segments if part else None

    @cached_property
    def compute_dtypes(self) -> dict[str, tuple[str, int]]:
        """For each parameter, the dtype and item size in which the model reads it."""
        read: dict[str, set[tuple[str, int]]] = {path: set() for path in self.parameters}
        for segment in self.segments:
            path_of = {tensor: path for path, tensor in segment.weights.items()}
            for op in segment.forward:
                for tensor in path_of.keys() & op.inputs:
                    seen = op.outputs[0] if op.primitive == "convert_element_type" else tensor
                    if op.kind == "view" or op.primitive == "slice_of_stack":
                        path_of[op.outputs[0]] = path_of[tensor]
                    else:
                        read[path_of[tensor]].add((seen.dtype, seen.itemsize))
        narrow = ({("bfloat16", 2)}, {("float16", 2)})
        own = {path: (tensor.dtype, tensor.itemsize) for path, tensor in self.parameters.items()}
        return {path: next(iter(seen)) if seen in narrow else own[path] for path, seen in read.items()}

    @cached_property
    def narrow_dtypes(self) -> tuple[str, ...]:
        used = {t.dtype for segment in self.segments for op in segment.backward for t in op.outputs}
        return tuple(sorted(used & {"bfloat16", "float16"}))

    @cached_property
    def convolutions(self) -> list[Op]:
        return [op for segment in self.segments for op in segment.ops if op.primitive == "conv_general_dilated"]

    def _trace_block(self, remat: Remat) -> Segment:
        block = checkpointed(self.objective.block, remat)
        return self._trace("block", block, self.objective.layer_shapes, self._stream, self.objective.batch)

    def _trace_loss(self, batch: Any, stream: jax.ShapeDtypeStruct | None) -> Segment:
        def loss(weights: Weights, x: Any, batch: Any, keys: Any) -> Any:
            if x is not None:
                return self.objective.head(weights, x, batch)
            return self.objective.whole(weights, keys[1], batch, keys[0])

        return self._trace("model" if stream is None else "head", loss, self._outer, stream, batch, is_loss=True)

    def _trace(self, name: str, part: Part, weights: Any, stream: Any, batch: Any, is_loss: bool = False) -> Segment:
        def both_ways(weights: Weights, x: Any, batch: Any, keys: Any) -> Any:
            def forward(weights: Weights, x: Any) -> tuple[Any, Any]:
                result = part(weights, x, batch, keys)
                if not is_loss:
                    return _checked_stream(result), (None, None)
                total, weight = as_weighted(result[0])
                return total, (weight, result[1])

            result, pullback, (weight, extras) = jax.vjp(forward, weights, x, has_aux=True)
            seed = checkpoint_name(jnp.zeros(result.shape, result.dtype), _TURN)
            return result, weight, extras, *pullback(seed)

        arguments = (weights, stream, batch, self._keys)
        with use_mode(Planning(self.chip)):
            jaxpr, shapes = jax.make_jaxpr(both_ways, return_shape=True)(*arguments)
        ops: list[Op] = []
        inputs = jax.tree.map(tensor_of, arguments)
        outputs = flatten(jaxpr, jax.tree.leaves(inputs), ops)
        result, weight, extras, gradients, dx = jax.tree.unflatten(jax.tree.structure(shapes), outputs)

        turn = next(index for index, op in enumerate(ops) if op.mark == _TURN)
        seed, results = ops[turn].outputs[0], jax.tree.leaves((result, weight, extras))
        passes = ops[:turn] + ops[turn + 1 :]
        streams = [t for t in (*([] if is_loss else [result, seed]), inputs[1], dx) if t is not None]
        # A custom derivative may read a weight, or give it a gradient, where the forward pass does not read it.
        zeros = zeros_of(passes, {op.inputs[1] for op in passes if op.primitive == "carry"})
        trained = {path: tensor for path, tensor in gradients.items() if path not in self.objective.frozen}
        moved = {path for path, tensor in trained.items() if tensor not in zeros and tensor.value != 0}
        ends = [*results, *streams, *(trained[path] for path in moved)]
        read = set(itertools.chain(ends, *(op.inputs for op in needed(passes, ends))))
        used = {path: tensor for path, tensor in inputs[0].items() if tensor in read or path in moved}
        gradients = {path: trained[path] for path in used if path in trained}
        kept = set(needed(passes, [*ends, *gradients.values()]))
        forward, backward = ([op for op in half if op in kept] for half in (ops[:turn], ops[turn + 1 :]))
        loss, aux = (results[:2], jax.tree.leaves(extras.aux)) if is_loss else ([], [])
        batch, keys = map(jax.tree.leaves, inputs[2:])
        return Segment(name, forward, backward, used, gradients, batch, keys, streams, seed, loss, aux)

    def _add(self, segment: Segment) -> Segment:
        for path, weight in segment.weights.items():
            self._classes.tie([self.parameters[path], weight, segment.gradients.get(path, weight)])
        for pair in zip(self.batch, segment.batch):
            self._classes.tie(pair)
        if self.stream is not None:
            self._classes.tie([self.stream, *segment.streams])
            self._classes.give(segment.keys[0], (BATCH,), "the rows' keys")
        for op in segment.ops:
            self._classes.add(op)
        return segment


def _checked_stream(x: Any) -> jax.Array:
    if not (isinstance(x, jax.Array) and x.ndim and jnp.issubdtype(x.dtype, jnp.floating)):
        raise InputError("stages.embed must return one floating-point array, with the batch's rows first")
    return x
