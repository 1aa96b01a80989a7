"""How a fused kernel shows itself to the planner: its dimensions and its costs, in place of its insides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from spmdplan.errors import InputError

DEVICES = "devices"  # among the sizes that a kernel's `work` is given: how many devices share out its experts


@dataclass(frozen=True)
class Work:
    """What one call costs on one device."""

    matmuls: tuple[tuple[int, int, int, int], ...] = ()  # each (count, m, n, k)
    attention_flops: float = 0
    moved_bytes: float = 0  # beyond reading the inputs and writing the outputs
    scratch_bytes: float = 0
    freed_bytes: float = 0  # of its weights, which it has read for the last time before it is at its fullest
    model_flops: float = 0  # the forward mathematics alone, by which MFU is counted
    # The backward mathematics for each result, which MFU counts if it is used. By default, a backward kernel's matmuls.
    gradient_flops: tuple[float, ...] = ()
    statistics: tuple[int, int] = (0, 0)  # small float32 all-reduces over `Kernel.normalises`: count, bytes
    exchanged: tuple[int, ...] = ()  # the bytes of each all-to-all over cp
    gathered: int = 0  # the bytes of int32 that it gathers over cp
    # Where remat keeps its result, that may have been widened, and under cp its inputs are kept as they were exchanged:
    kept_bytes: int = 0  # what they take beyond their own size
    exchanged_again: tuple[int, ...] = ()  # by the backward pass
    shared_out: tuple[tuple[str, int], ...] = ()  # the dtype and bytes of each all-to-all over `Kernel.shares_out`


class Attention(NamedTuple):
    """Which attention a kernel is."""

    kernel: str  # such as "cudnn"
    masks_documents: bool
    is_capped: bool = False  # whether its scores have a soft cap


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
    normalises: str = ""  # a letter over which it adds up statistics, as a softmax does
    # (x, k): each token uses k of the entries of x. It sends the tokens to them, so one axis may split both.
    shares_out: tuple[str, str] | None = None
    transposes: int = 0  # where autodiff makes a per-device kernel's backward pass: how many inputs the two share

    attention: Attention | None = None

    def __call__(self, inputs: Sequence[jax.Array], outputs: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array]:
        self._check([*inputs], [*outputs])
        avals = tuple(jax.core.ShapedArray(output.shape, output.dtype) for output in outputs)
        return kernel_p.bind(*inputs, kernel=self, avals=avals)

    def _check(self, inputs: list[Any], outputs: list[Any]) -> None:
        """A wrong signature would tie the wrong dimensions together, and the model would get the blame."""
        sides = [side.split(",") for side in self.signature.split("->")]
        if not inputs:
            sides[0] = []
        terms, shapes = [term for side in sides for term in side], [x.shape for x in (*inputs, *outputs)]
        place = f"kernel {self.name!r}, {self.signature!r},"
        if list(map(len, sides)) != [len(inputs), len(outputs)] or list(map(len, terms)) != list(map(len, shapes)):
            raise InputError(f"{place} needs one letter for each dimension of {shapes}, and no spaces or dots")
        sizes: dict[str, int] = {}
        for letter, size in zip("".join(terms), (size for shape in shapes for size in shape)):
            if sizes.setdefault(letter, size) != size:
                raise InputError(f"{place} gives {letter} the sizes {sizes[letter]} and {size}")
        if unknown := set(self.whole + self.spans + self.normalises) - set(sizes):
            raise InputError(f"{place} has no letter {min(unknown)}")


def like(x: jax.Array, dtype: jax.typing.DTypeLike | None = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype if dtype is None else dtype)


def _refuse_derivative(*_: Any, kernel: Kernel, **__: Any) -> None:
    raise InputError(f"kernel {kernel.name!r} has no derivative; call it inside `with_gradient`, with a backward one")


def _one_at_a_time(inputs: Sequence[jax.Array], mapped: Sequence[int | None], **params: Any) -> tuple[Any, list[int]]:
    """Under a model's own `vmap` a kernel is priced as a loop, whose entries no axis splits."""

    def one(entries: dict[int, jax.Array]) -> list[jax.Array]:
        return kernel_p.bind(*(entries.get(at, x) for at, x in enumerate(inputs)), **params)

    stacks = {
        at: jnp.moveaxis(inputs[at], dimension, 0) for at, dimension in enumerate(mapped) if dimension is not None
    }
    return jax.lax.map(one, stacks), [0] * len(params["avals"])


kernel_p = Primitive("spmdplan_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *inputs, kernel, avals: avals)
ad.primitive_jvps[kernel_p] = _refuse_derivative
batching.primitive_batchers[kernel_p] = _one_at_a_time
