"""Logical names on activations. The planner reads them as marks, and the step turns them into constraints."""

from dataclasses import dataclass

import jax
from jax.ad_checkpoint import checkpoint_name

from spmdplan.errors import InputError
from spmdplan.layout.axes import BATCH, LENGTH
from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import Names
from spmdplan.ops.fused import FusedOp
from spmdplan.ops.modes import Sharded

ROWS = (BATCH, LENGTH)  # the leading dimensions of an activation
_MARK = "spmdplan.names:"


def named(x: jax.Array, *names: str | None) -> jax.Array:
    """Gives each dimension of an activation its logical name, or None."""
    if len(names) != x.ndim:
        raise InputError(f"{len(names)} names {names} were given to an array of shape {x.shape}")
    return _Naming(names, constrains=True)(x)


def noted(x: jax.Array, *names: str | None) -> jax.Array:
    """Tells the planner the names, and constrains nothing. It is for data that every device has anyway."""
    return _Naming(names, constrains=False)(x)


def names_in(mark: str) -> Names | None:
    """The names that a `checkpoint_name` in the planner's trace carries, if it is one of ours."""
    if not mark.startswith(_MARK):
        return None
    return tuple(name or None for name in mark.removeprefix(_MARK).split(","))


@dataclass(frozen=True)
class _Naming(FusedOp):
    names: Names
    constrains: bool

    def reference(self, x: jax.Array) -> jax.Array:
        return x

    def declared(self, chip: Chip, x: jax.Array) -> jax.Array:
        return checkpoint_name(x, _MARK + ",".join(name or "" for name in self.names))

    def sharded(self, mode: Sharded, x: jax.Array) -> jax.Array:
        return mode.pin(x, mode.rules.spec(self.names)) if self.constrains else x
