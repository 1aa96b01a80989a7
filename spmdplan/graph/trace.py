"""Traces an objective's loss and gradient on abstract shapes. Nothing is allocated or compiled."""

import itertools
import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from spmdplan.errors import InputError
from spmdplan.graph.complete import Classes
from spmdplan.graph.cuts import Cuts
from spmdplan.graph.experts import ExpertUse, expert_use, why_not_shared_out
from spmdplan.graph.flatten import downstream, needed, tensor_of
from spmdplan.graph.ops import Op, Segment, Tensor
from spmdplan.graph.optimizer import treats_layers_alike
from spmdplan.graph.segments import Arguments, Results, trace_segment
from spmdplan.graph.sequence import sequence_sizes
from spmdplan.layout.axes import BATCH, EXPERT_AXES, EXPERTS, LAYERS, LENGTH, Axes
from spmdplan.layout.cluster import Chip
from spmdplan.layout.strategy import Remat
from spmdplan.model.keys import Given
from spmdplan.model.loss import as_weighted
from spmdplan.model.objective import Objective
from spmdplan.model.parts import side_loss
from spmdplan.model.stacks import BlockFunction, HeldStack
from spmdplan.model.tree import Weights, abstract_key
from spmdplan.ops.declared import Attention
from spmdplan.ops.fp8 import SCALED
from spmdplan.ops.names import names_in
from spmdplan.ops.remat import checkpointed
from spmdplan.passes.jaxprs import dtypes_in, is_rbg


class _Read(NamedTuple):
    """How an operation takes a parameter."""

    dtype: str
    itemsize: int
    is_scaled: bool


class Graph:
    """The whole batch's program. One layer of each stack is traced for each remat policy, so depth is free."""

    def __init__(self, objective: Objective, chip: Chip, remat: Remat = "none", with_layers: bool = True) -> None:
        self.objective, self.chip, self._first_remat = objective, chip, remat
        self._classes = Classes()
        self.parameters = {path: tensor_of(shape) for path, shape in objective.shapes.items()}
        self.carried_bytes = sum(math.prod(t.shape) * t.itemsize for t in map(tensor_of, objective.carried.values()))
        self.batch = [tensor_of(leaf) for leaf in jax.tree.leaves(objective.batch)]
        for path, tensor in self.parameters.items():
            stack = (LAYERS,) if path in objective.stacked else ()
            self._classes.offer(tensor, objective.names.get(path, stack), f"parameter {path}")
        for tensor in self.batch:
            self._classes.give(tensor, (BATCH,), "the batch")

        self._keys = jax.eval_shape(self._keys_of_parts, abstract_key(), objective.carried)
        self._blocks: dict[tuple[int, int], BlockFunction] = {}  # by stack and place in its pattern
        self._traced_from: dict[Segment, tuple[Callable[..., Results], Arguments]] = {}
        self._layers: dict[Remat, list[Segment]] = {}
        self.entry: Segment | None = None
        self.stream: list[Tensor] = []  # its leaves; a model with no stack has none
        self._stream_shapes: Any = None
        if objective.stacks:
            self.entry = self._add(self._trace_entry())
        layers = self._layers[remat] = self._trace_layers(remat) if with_layers else []
        self.exit = self._add(self._trace_exit())
        self._classes.finish()
        # Enough for all questions about the forward pass, which no remat policy changes.
        self.segments = [segment for segment in (self.entry, *layers, self.exit) if segment]
        part = cache(self._segments_of_part)
        self.cuts = Cuts(objective, self.segments, part)
        # These also allow a cut that changes the result only in that each part draws its own random numbers.
        self.redrawing_cuts = Cuts(objective, self.segments, part, may_redraw=True)
        if with_layers:
            self._refuse_hidden_state()
            self._check_block_aux()

    def layers(self, remat: Remat | None = None) -> list[Segment]:
        """One layer of each stack, under that remat policy or else under the first that was traced."""
        remat = remat or self._first_remat
        if remat not in self._layers:
            self._layers[remat] = self._trace_layers(remat)
            self._classes.finish()
        return self._layers[remat]

    @property
    def attentions(self) -> dict[str, Attention]:
        """The model's attention kernels, by the names that people see."""
        kernels = (op.kernel for segment in self.segments for op in segment.forward if op.kernel)
        return {kernel.name: kernel.attention for kernel in kernels if kernel.attention}

    @cached_property
    def experts(self) -> ExpertUse:
        depths = dict(zip(self.layers(), (stack.layers for stack in self.objective.stacks)))
        return expert_use(self.segments, [depths.get(segment, 1) for segment in self.segments])

    @cached_property
    def ep_refusal(self) -> str | None:
        """Why no axis may share out the model's experts."""
        if not self.experts.counts:
            return "the model has none (in your own, they are spmdplan.nn.Experts)"
        return why_not_shared_out(self.segments, self.experts.paths, self._with_one_expert)

    def _with_one_expert(self, segment: Segment) -> Segment:
        part, arguments = self._traced_from[segment]
        weights = dict(arguments.weights)
        for path in self.experts.paths.intersection(weights):
            names, x = self.parameters[path].names, weights[path]
            shape = [1 if name == EXPERTS else size for name, size in zip(names[-x.ndim :], x.shape)]
            weights[path] = jax.ShapeDtypeStruct(shape, x.dtype)
        return trace_segment(segment.name, part, arguments._replace(weights=weights), self.chip, self.objective.frozen)[
            0
        ]

    def usable(self, axes: Axes) -> Axes:
        """For a message, which names no axis for experts unless the model has some."""
        return tuple(axis for axis in axes if self.experts.counts or axis not in EXPERT_AXES)

    @cached_property
    def lengths(self) -> list[int]:
        """Of each leaf of the batch that has a `length`."""
        return [size for t in self.batch for name, size in zip(t.names, t.shape) if name == LENGTH]

    @cached_property
    def names_length(self) -> bool:
        """Whether the body's activations are named along `length`. A parameter's name alone constrains none of them."""
        bodies = self.layers() or [self.exit]
        return any(LENGTH in (names_in(op.mark) or ()) for body in bodies for op in body.forward)

    @cached_property
    def sequence(self) -> dict[str, int]:
        """The size of each dimension along which tokens lie, by its logical name."""
        return {LENGTH: self.lengths[0]} if self.lengths else sequence_sizes(self.segments)

    @cached_property
    def may_split_sequence(self) -> bool:
        """Whether the step can hold its activations split along the sequence: by their names, or else in the stream."""
        is_in_stream = any(name in self.sequence for leaf in self.stream for name in leaf.names)
        return is_in_stream or (self.names_length and bool(self.lengths))

    @property
    def dropped_names(self) -> list[str]:
        """The places whose names lost to another name of the same dimension."""
        return self._classes.dropped

    @cached_property
    def layers_draw_with_rbg(self) -> bool:
        """If so, they must not be run under a `vmap`, as stages and replicas are. Each row's own key is never rbg."""
        ops = [op for layer in self.layers() for op in layer.ops] if not self.objective.is_staged else []
        dtypes = (dtype for op in ops for dtype in (*(tensor.dtype for tensor in op.inputs), *dtypes_in(op.params)))
        return any(map(is_rbg, dtypes))

    @cached_property
    def may_interleave(self) -> bool:
        """Whether the optimizer allows the reordering of layers that virtual stages need."""
        return treats_layers_alike(self.objective)

    @cached_property
    def unreached(self) -> list[str]:
        """The trained parameters on which the loss does not depend. It follows each leaf of the stream backwards."""
        reached: set[str] = set()
        leaves: set[int] = set()  # those on which the loss depends, where the segment hands them on
        for segment in reversed(self.segments):
            while True:
                ends = [*segment.loss, *segment.side_loss, *(segment.handed.values[leaf] for leaf in leaves)]
                read = {*ends, *(tensor for op in needed(segment.forward, ends) for tensor in op.inputs)}
                taken = {leaf for leaf, tensor in enumerate(segment.taken.values) if tensor in read}
                if not segment.is_layer or taken <= leaves:
                    break
                leaves |= taken  # the layer before it hands those on
            reached.update(path for path, tensor in segment.weights.items() if tensor in read)
            leaves = leaves if segment.is_layer else taken
        return [path for path in self.objective.trained if path not in reached]

    def _refuse_hidden_state(self) -> None:
        """Finds state that would be trained, such as the second of Haiku's `(params, state)`."""
        returned = {tensor.shape for tensor in self.exit.aux} - {()}
        for path in self.unreached if returned else ():
            if self.parameters[path].shape in returned and any(path in own.weights for own in self.segments):
                raise InputError(
                    f"{path} looks like state, since only aux depends on it, and yet it would be trained. Have init "
                    'return {"params": ..., "state": {...}}, and return the new {"state": {...}} as aux'
                    + (", without `stages`, which cannot update state" if self.stream else "")
                )

    def _check_block_aux(self) -> None:
        """The step averages a block's metrics over the batch's parts, and weighs its side losses before any exit."""
        if any(name in (BATCH, LENGTH) for layer in self.layers() for tensor in layer.aux for name in tensor.names):
            raise InputError("a block's metric has an entry for each row or token; return their mean")
        has_side_loss = any(layer.side_loss for layer in self.layers())
        if has_side_loss and self.exit.loss[1] in downstream(self.exit.forward, self.exit.taken.values):
            raise InputError("with side losses, the weight of a Weighted loss must not depend on the stream")

    @property
    def block_reads(self) -> tuple[str, ...]:
        """The leaves of the batch that every stack uses."""
        paths = [jax.tree_util.keystr(path, simple=True) for path, _ in jax.tree.leaves_with_path(self.objective.batch)]

        def read_by(layer: Segment) -> set[str]:
            read = {tensor for op in layer.forward for tensor in op.inputs}
            return {path for path, tensor in zip(paths, layer.batch) if tensor in read}

        each = list(map(read_by, self.layers()))
        return tuple(path for path in paths if each and all(path in read for read in each))

    def resized(self, size: Callable[[str | None, int], int], with_layers: bool = True) -> "Graph | None":
        """The same model on another batch, if it takes that. `size` is given each dimension's name and old size."""
        leaves = (
            jax.ShapeDtypeStruct(list(map(size, tensor.names, tensor.shape)), leaf.dtype)
            for tensor, leaf in zip(self.batch, jax.tree.leaves(self.objective.batch))
        )
        try:
            return Graph(self.objective.with_batch(leaves), self.chip, self._first_remat, with_layers)
        except Exception:  # whatever the user's model raises
            return None

    def _segments_of_part(self, parts: tuple[tuple[str, int], ...], with_layers: bool) -> list[Segment] | None:
        part = self.resized(lambda name, size: size // dict(parts).get(name or "", 1), with_layers)
        return part.segments if part else None

    @cached_property
    def compute_dtypes(self) -> dict[str, tuple[str, int]]:
        """For each parameter, the dtype and item size in which the model reads it."""
        dtypes = {path: (tensor.dtype, tensor.itemsize) for path, tensor in self.parameters.items()}
        for path, reads in self._reads.items():
            if len(reads) == 1 and ((read := next(iter(reads))).is_scaled or read.dtype in ("bfloat16", "float16")):
                dtypes[path] = read.dtype, read.itemsize
        return dtypes

    @cached_property
    def scaled(self) -> frozenset[str]:
        """The parameters that nothing reads but the scaled matmuls of fp8."""
        return frozenset(path for path, reads in self._reads.items() if [own.is_scaled for own in reads] == [True])

    @cached_property
    def _reads(self) -> dict[str, set["_Read"]]:
        reads: dict[str, set[_Read]] = {path: set() for path in self.parameters}
        for segment in self.segments:
            path_of, marked = {tensor: path for path, tensor in segment.weights.items()}, set[Tensor]()
            for op in segment.forward:
                for tensor in path_of.keys() & op.inputs:
                    seen = op.outputs[0] if op.primitive == "convert_element_type" else tensor
                    if op.kind == "view" or op.primitive == "slice_of_stack":
                        path_of[op.outputs[0]] = path_of[tensor]
                        marked.update(op.outputs if op.mark == SCALED or tensor in marked else ())
                    else:
                        reads[path_of[tensor]].add(_Read(seen.dtype, seen.itemsize, tensor in marked))
            for tensor in path_of.keys() & segment.handed.values:
                reads[path_of[tensor]].add(_Read(tensor.dtype, tensor.itemsize, False))
        return reads

    @cached_property
    def narrow_dtypes(self) -> tuple[str, ...]:
        used = {t.dtype for segment in self.segments for op in segment.backward for t in op.outputs}
        return tuple(sorted(used & {"bfloat16", "float16"}))

    @cached_property
    def convolutions(self) -> list[Op]:
        return [op for segment in self.segments for op in segment.ops if op.primitive == "conv_general_dilated"]

    def _keys_of_parts(self, key: jax.Array, carried: Weights) -> tuple[Any, list[Any], Given]:
        """What the entry, a layer of each stack and the exit take as their keys."""
        objective, keys = self.objective, self.objective.keys(key)
        keying = objective.keying(carried, objective.batch)
        if not keys.ndim:
            keys = jax.tree.map(lambda x: x[0], keying.for_microbatches(keys[None]))
        layers = [keying.layer(keys, stack, jnp.int32(0)) for stack in range(len(objective.stacks))]
        counters = {path: carried[path] for path in objective.counters}
        others = {path: x for path, x in carried.items() if path not in counters}
        return keying.entry(keys), layers, Given((keying.exit(keys), counters), others)

    def _trace_entry(self) -> Segment:
        entry = checkpointed(self.objective.entry, "full")  # the step runs it again for its backward pass
        segment, self._stream_shapes = self._trace(
            "embedding",
            lambda weights, _, batch, keys: Results(stream=entry(weights, batch, keys)),
            self.objective.shapes,
            self._keys[0],
        )
        self.stream = segment.handed.values
        for leaf in self.stream if self.objective.is_staged else ():  # a stream that was found may hold anything
            self._classes.give(leaf, (BATCH,), "the stream")
        return segment

    def _trace_layers(self, remat: Remat) -> list[Segment]:
        def trace(stack: HeldStack, keys: Any, name: str) -> Segment:
            positions = itertools.cycle(range(max(stack.blocks, 1)))

            def rematerialized(block: BlockFunction) -> BlockFunction:
                """Given the same function under each policy, JAX traces and differentiates it only once."""
                return checkpointed(self._blocks.setdefault((id(stack), next(positions)), block), remat)

            def layer(*arguments: Any) -> Results:
                stream, aux = stack.layer(rematerialized)(*arguments)
                return Results(stream=stream, side_loss=side_loss(aux), aux=aux)

            return self._add(self._trace(name, layer, stack.layer_shapes, keys)[0])

        stacks = self.objective.stacks
        numbers = itertools.accumulate((bool(stack.blocks) for stack in stacks), initial=0)
        names = [f"{'block of' if own.blocks else 'work before'} stack {at}" for own, at in zip(stacks, numbers)]
        names = names if len(stacks) > 1 else ["block"]
        return list(map(trace, stacks, self._keys[1], names))

    def _trace_exit(self) -> Segment:
        def exit(weights: Weights, stream: Any, batch: Any, given: Given) -> Results:
            keys, counters = given.random
            loss, (aux, updated) = self.objective.exit(weights, counters | given.fixed, stream, batch, keys)
            total, weight = as_weighted(loss)
            return Results(loss=total, weight=weight, aux=aux, updated=updated)

        name = "head" if self.stream else "model"
        return self._trace(name, exit, self.objective.shapes, self._keys[2])[0]

    def _trace(self, name: str, part: Callable[..., Results], weights: Any, keys: Any) -> tuple[Segment, Any]:
        arguments = Arguments(weights, self._stream_shapes, self.objective.batch, keys)
        segment, handed = trace_segment(name, part, arguments, self.chip, self.objective.frozen)
        self._traced_from[segment] = part, arguments
        if not segment.is_layer and (used := [path for path in segment.weights if path in self.objective.stacked]):
            raise InputError(
                "stages.embed and stages.head must not use the stack that stages.layers picks, "
                f"and the {name} reads {used[0]}"
            )
        return segment, handed

    def _add(self, segment: Segment) -> Segment:
        """Ties the segment's dimensions to the model's."""
        for path, weight in segment.weights.items():
            self._classes.tie([self.parameters[path], weight, segment.gradients.get(path, weight)])
        for pair in zip(self.batch, segment.batch):
            self._classes.tie(pair)
        for same_leaf in zip(self.stream, *filter(None, (*segment.handed, *segment.taken))):
            self._classes.tie(same_leaf)
        if self.objective.is_staged:
            self._classes.give(segment.keys[0], (BATCH,), "the rows' keys")
        for op in segment.ops:
            self._classes.add(op)
        return segment
