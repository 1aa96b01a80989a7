"""Each token's position in its row."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from spmdplan.layout.axes import LENGTH
from spmdplan.layout.cluster import Chip
from spmdplan.ops.declared import Kernel, Work
from spmdplan.ops.fused import FusedOp
from spmdplan.ops.modes import REPLICA, Sharded
from spmdplan.ops.names import named

_KERNEL = Kernel("positions", "->l", lambda sizes, cp: Work())


@dataclass(frozen=True)
class Positions(FusedOp):
    length: int  # of the part of a row that is at hand

    def reference(self) -> jax.Array:
        return jnp.arange(self.length)

    def declared(self, chip: Chip) -> jax.Array:
        [positions] = _KERNEL([], [jax.ShapeDtypeStruct((self.length,), jnp.int32)])
        return named(positions, LENGTH)

    def sharded(self, mode: Sharded) -> jax.Array:
        if mode.cp == 1:
            return self.reference()
        return jax.lax.axis_index(REPLICA) % mode.cp * self.length + jnp.arange(self.length)
