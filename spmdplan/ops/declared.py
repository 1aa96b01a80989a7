"""How a fused kernel shows itself to the planner: its dimensions and its costs, in place of its insides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive


@dataclass(frozen=True)
class Work:
    """What one call costs on one device."""

    matmuls: tuple[tuple[int, int, int, int], ...] = ()  # each (count, m, n, k)
    attention_flops: float = 0
    moved_bytes: float = 0  # beyond reading the inputs and writing the outputs
    scratch_bytes: float = 0
    freed_bytes: float = 0  # of its weights, which it has read for the last time before it is at its fullest
    model_flops: float = 0  # the forward mathematics alone, by which MFU is counted
    statistics: tuple[int, int] = (0, 0)  # small float32 all-reduces over `Kernel.normalises`: count, bytes
    exchanged: tuple[int, ...] = ()  # the bytes of each all-to-all over cp
    gathered: int = 0  # the bytes of int32 that it gathers over cp
    # Where remat keeps its result, that may have been widened, and under cp its inputs are kept as they were exchanged:
    kept_bytes: int = 0  # what they take beyond their own size
    exchanged_again: tuple[int, ...] = ()  # by the backward pass


class Attention(NamedTuple):
    """Which attention a kernel is."""

    kernel: str  # such as "cudnn"
    masks_documents: bool


@dataclass(frozen=True)
class Kernel:
    """A kernel's dimensions, one letter each as in einsum. A letter that an output lacks is summed over."""

    name: str
    signature: str
    work: Callable[[Mapping[Any, int], int], Work]  # from a device's size of each letter, and cp
    whole: str = ""  # letters that it cannot split
    spans: str = ""  # a letter whose entries it mixes, and across which it communicates by itself under cp
    # (k, h): each entry of k serves a run of h, so k is split only in step with h.
    groups: tuple[str, str] | None = None
    normalises: str = ""  # a letter over which it takes a softmax
    transposes: int = 0  # in a backward kernel: how many of its first inputs were the forward kernel's too

    attention: Attention | None = None

    def __call__(self, inputs: Sequence[jax.Array], outputs: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        avals = tuple(jax.core.ShapedArray(output.shape, output.dtype) for output in outputs)
        return kernel_p.bind(*inputs, kernel=self, avals=avals)


def like(x: jax.Array, dtype: jax.typing.DTypeLike | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype if dtype is None else dtype)


kernel_p = Primitive("spmdplan_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *inputs, kernel, avals: avals)
