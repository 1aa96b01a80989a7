"""Parameters with logical names, whose initial values depend on the seed and their path alone."""

import math
import zlib
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from spmdplan.errors import InputError
from spmdplan.layout.axes import LAYERS
from spmdplan.ops.names import noted

_TABLE = "vocab", "embed"


@dataclass(frozen=True)
class Scope:
    """Makes the parameters of one part of a model. Sizes are given by name: `embed=768, mlp=3072`."""

    key: jax.Array
    path: str = ""
    layers: int | None = None

    def child(self, name: str) -> "Scope":
        return replace(self, path=f"{self.path}{name}.")

    def stack(self, name: str, layers: int) -> "Scope":
        """A child whose parameters all get a first dimension of `layers`."""
        return replace(self.child(name), layers=layers)

    def normal(self, name: str, std: float, /, **sizes: int) -> nnx.Param:
        sizes = self._stacked(sizes)
        key = jax.random.fold_in(self.key, zlib.crc32(f"{self.path}{name}".encode()))
        return _parameter(_normal(key, std, tuple(sizes.values())), sizes)

    def constant(self, value: float, /, **sizes: int) -> nnx.Param:
        sizes = self._stacked(sizes)
        return _parameter(jnp.full(tuple(sizes.values()), value, jnp.float32), sizes)

    def _stacked(self, sizes: dict[str, int]) -> dict[str, int]:
        return sizes if self.layers is None else {LAYERS: self.layers, **sizes}


def _normal(key: jax.Array, std: float, shape: tuple[int, ...]) -> jax.Array:
    """A sum of six uniform 10-bit integers, scaled. It is the same to the bit on every layout and platform,
    where the last bit of `jax.random.normal` depends on how XLA vectorises each device's piece."""
    words = jax.random.bits(key, (2, *shape), jnp.uint32)
    total = ((words & 1023) + (words >> 10 & 1023) + (words >> 20 & 1023)).sum(0).astype(jnp.int32)
    return (total - 3 * 1023).astype(jnp.float32) * (std / math.sqrt((1024**2 - 1) / 2))


def _parameter(value: jax.Array, sizes: dict[str, int]) -> nnx.Param:
    return nnx.Param(value, out_sharding=tuple(sizes), eager_sharding=False)


def names_of(parameter: nnx.Param) -> tuple[str, ...]:
    """A parameter's logical names. One layer's slice of a stack still carries the whole stack's."""
    if not (names := parameter.get_metadata().get("out_sharding")):
        raise InputError(f"a parameter of shape {parameter.shape} has no logical names; make it with nn.Scope")
    return tuple(names)[-parameter.ndim :]


def table_of(parameter: nnx.Param) -> tuple[jax.Array, tuple[str, ...]]:
    """An embedding or output table, with its names. A stock layer's has none, and is taken as `[vocab, embed]`."""
    if parameter.get_metadata().get("out_sharding"):
        return parameter.get_value(), names_of(parameter)
    return noted(parameter.get_value(), *_TABLE), _TABLE


def rounded(parameter: nnx.Param, dtype: jax.typing.DTypeLike) -> jax.Array:
    """A parameter as the compute dtype holds it, but typed float32, so that its gradient sums in float32."""
    return _round(parameter.get_value(), jnp.dtype(dtype))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _round(value: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return value.astype(dtype).astype(value.dtype)


_round.defjvp(lambda dtype, primals, tangents: (_round(primals[0], dtype), tangents[0]))
