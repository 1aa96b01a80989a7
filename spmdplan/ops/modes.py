"""The mode, which decides what a fused operation does, and what the runtime's mode offers to kernels.

The same model code runs in three modes. With none set, every operation is its plain formula on one device: that is
the reference that `verify` compares with. While the planner traces, operations declare their dimensions and costs.
Under the runtime they become sharding constraints and tuned kernels. A recording only puts that choice off.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from spmdplan.layout.axes import Axes
from spmdplan.layout.cluster import Chip
from spmdplan.layout.mesh import chip_of, partition_spec, sharding
from spmdplan.layout.rules import Rules, Shape, Spec, even_part, local_shape, padded_shape, wire_spec

REPLICA = "spmdplan.replica"  # the vmap axis along which the replicas are stacked


@dataclass(frozen=True)
class Planning:
    """The planner is tracing, for a cluster of this chip."""

    chip: Chip


@dataclass(frozen=True)
class Recording:
    """A model is traced to find its blocks. The trace will be run in the other modes, so no choice is made yet."""


@dataclass(frozen=True)
class Sharded:
    """The runtime is building a step on this mesh."""

    mesh: Mesh
    rules: Rules
    eager: bool = False
    attention: str | None = None  # a kernel to use in place of the platform's
    ordered: bool = False  # whether the runtime orders collectives, and so needs each apart from its matmul
    # The splits that the replicas have made already, and that `rules` therefore lacks.
    replica_rules: Rules = field(default_factory=Rules)

    @property
    def chip(self) -> Chip:
        return chip_of(self.mesh.devices.flat[0])

    @property
    def cp(self) -> int:
        return self.mesh.shape.get("cp", 1)

    def local_shape(self, shape: Shape, spec: Spec) -> Shape:
        return local_shape(shape, spec, self.mesh.shape)

    def pin(self, x: jax.Array, spec: Spec) -> jax.Array:
        """Tells the compiler that the array is split in this way."""
        if self.eager:
            spec = even_part(x.shape, spec, self.mesh.shape)
        return jax.lax.with_sharding_constraint(x, sharding(self.mesh, spec))

    def pad(self, x: jax.Array, spec: Spec, shape: Shape | None = None) -> jax.Array:
        """Pads with zeros to `shape`, or else until the spec divides it. XLA pads alike, so no data moves."""
        shape = shape or padded_shape(x.shape, spec, self.mesh.shape)
        x = self.pin(x, spec)
        if shape == x.shape:
            return x
        return self.pin(jnp.pad(x, [(0, full - size) for full, size in zip(shape, x.shape)]), spec)

    def unpad(self, x: jax.Array, shape: Shape, spec: Spec) -> jax.Array:
        return x if shape == x.shape else self.pin(jax.lax.slice(x, (0,) * x.ndim, shape), spec)

    def per_device(
        self,
        function: Callable[..., Sequence[jax.Array]],
        inputs: Sequence[tuple[jax.Array, Spec]],
        outputs: Sequence[Spec],
    ) -> Sequence[jax.Array]:
        """Runs a function on each device's pieces. The function returns a list, with an array for each output spec.

        Inputs are padded with zeros until their specs divide them, and the outputs come back padded.
        """
        return self._mapped(lambda *pieces: tuple(function(*pieces)), inputs, tuple(map(partition_spec, outputs)))

    def tree_per_device(
        self, function: Callable[..., Any], inputs: Sequence[tuple[jax.Array, Spec]], spec: Spec
    ) -> Any:
        """Likewise, for a function that returns any pytree, all of whose arrays have one spec."""
        return self._mapped(function, inputs, partition_spec(spec))

    def _mapped(self, function: Callable[..., Any], inputs: Sequence[tuple[jax.Array, Spec]], out_specs: Any) -> Any:
        mapped = jax.shard_map(
            function,
            mesh=self.mesh,
            in_specs=tuple(partition_spec(spec) for _, spec in inputs),
            out_specs=out_specs,
            check_vma=False,  # the checker refuses the runtime's vmaps over replicas and stages
        )
        return (jax.jit(mapped) if self.eager else mapped)(*(self.pad(x, spec) for x, spec in inputs))

    def summed(
        self,
        function: Callable[..., jax.Array],
        inputs: Sequence[tuple[jax.Array, Spec]],
        axes: Axes,
        shape: Shape,
        spec: Spec,
    ) -> jax.Array:
        """Runs a function on each device's pieces, and adds up its results over the axes that split what it sums.

        `shape` and `spec` are those of the sum.
        """
        [parts] = self.per_device(lambda *pieces: [function(*pieces)[None]], inputs, [(axes, *spec)])
        return self.total(parts, shape, spec)

    def total(self, parts: jax.Array, shape: Shape, spec: Spec) -> jax.Array:
        """Adds up the devices' partial results, stacked on the first dimension, in their own dtype."""
        return self.unpad(jax.lax.reduce_sum(parts, (0,)), shape, spec)

    def total_activation(self, parts: jax.Array, axes: Axes, shape: Shape, spec: Spec) -> jax.Array:
        """`total` over the given axes. Where they are pp and tp, each tp rank takes only its share across pp."""
        if axes != ("pp", "tp"):
            return self.total(parts, shape, spec)
        wire = wire_spec(spec, self.mesh.shape)
        parts = parts.reshape(self.mesh.shape["pp"], -1, *parts.shape[1:])
        by_stage = self.pin(jax.lax.reduce_sum(parts, (1,)), (("pp",), *wire))
        return self.pin(self.total(by_stage, shape, wire), wire)


Mode = Planning | Recording | Sharded | None

# Unlike a context variable, this is part of jit's cache key: a trace of one mode is never reused in another.
_mode: Any = jax.make_user_context(None)


def current_mode() -> Mode:
    return _mode.value


def use_mode(mode: Mode) -> AbstractContextManager[None]:
    return _mode(mode)


def shard_offset(axes: Axes, size: int) -> jax.Array | int:
    """Inside `per_device`: where this device's `size` entries start in a dimension that the axes split."""
    return jax.lax.axis_index(axes) * size if axes else 0
