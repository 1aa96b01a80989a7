"""The variables of a model that is tuned with LoRA (Hu et al., 2021): frozen weights, and adapters beside some."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

RANK = "lora"  # the logical name of an adapter's narrow dimension


class Frozen(nnx.Variable):
    """A parameter that is not trained. It has no gradient and no moments."""


def is_frozen(weight: Any) -> bool:
    return isinstance(weight, Frozen)


class Adapted(nnx.Module):
    """Stands in a weight's place, and means `base + scale * lora_a @ lora_b`.

    `nn.project` and `nn.combine` multiply by the factors apart. Other code gets the sum, by `[...]`, `get_value()`
    or `@`. `sides` counts the dimensions of the matrix's input and of its output, which come last.
    """

    def __init__(
        self, base: Frozen, lora_a: nnx.Param, lora_b: nnx.Param, scale: float, sides: tuple[int, int]
    ) -> None:
        self.base, self.lora_a, self.lora_b = base, lora_a, lora_b
        self._form = scale, sides

    @property
    def scale(self) -> float:
        return self._form[0]

    def get_value(self) -> jax.Array:
        """Added in float32, so that a change far smaller than the base is rounded only once."""
        base, (inputs, outputs) = self.base.get_value(), self._form[1]
        a, b = self.lora_a.get_value(), self.lora_b.get_value()
        matrices = tuple(range(base.ndim - inputs - outputs))  # layers or experts
        dimensions = ((a.ndim - 1,), (len(matrices),)), (matrices, matrices)
        a, b = (a * self.scale).astype(base.dtype), b.astype(base.dtype)
        return (base + jax.lax.dot_general(a, b, dimensions, preferred_element_type=jnp.float32)).astype(base.dtype)

    def get_metadata(self) -> dict[str, Any]:
        return self.base.get_metadata()

    def __getitem__(self, index: Any) -> jax.Array:
        return self.get_value()[index]

    def __matmul__(self, other: jax.Array) -> jax.Array:
        return self.get_value() @ other

    def __rmatmul__(self, other: jax.Array) -> jax.Array:
        return other @ self.get_value()

    def astype(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        return self.get_value().astype(dtype)

    __jax_array__ = get_value
    value = property(get_value)
    T = property(lambda self: self.get_value().T)
    shape = property(lambda self: self.base.shape)
    ndim = property(lambda self: self.base.ndim)
    dtype = property(lambda self: self.base.dtype)
