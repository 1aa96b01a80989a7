"""The experts' gated feed-forwards, each on the tokens that chose it. `expert_kernels` holds what the step runs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from spmdplan.layout.axes import EXPERTS
from spmdplan.layout.cluster import Chip
from spmdplan.layout.rules import ways
from spmdplan.ops.declared import DEVICES, Kernel, Work, like
from spmdplan.ops.expert_kernels.exchange import Exchange
from spmdplan.ops.expert_kernels.grouped import tile_bound
from spmdplan.ops.expert_kernels.local import LocalExperts, Matrices, Tokens
from spmdplan.ops.expert_kernels.on_mesh import OnMesh
from spmdplan.ops.expert_kernels.room import Room
from spmdplan.ops.fused import FusedOp, with_gradient
from spmdplan.ops.modes import Sharded
from spmdplan.ops.names import ROWS, named
from spmdplan.ops.remat import CHOICES, MATMUL, WIDE_MATMUL

NONE = -1  # a choice of no expert
_FFN = "expert_mlp"
_TOKENS, _OPENED = "ble,blk,blk", "blkm,blkm"


def choose_kernel(chip: Chip, dtype: jnp.dtype) -> str:
    return "megablox" if chip.platform == "tpu" and dtype != jnp.float16 else "batched"


@dataclass(frozen=True)
class Mixture(FusedOp):
    """Takes `[batch, length, embed]` tokens, their `[batch, length, choices]` experts and the shares of those, and then
    the gate, up and down matrices, with the experts first. No token chooses an expert twice.
    """

    experts: int
    activation: Callable[[jax.Array], jax.Array]
    capacity_factor: float | None  # the choices already keep to it, so it only makes the buffers smaller
    is_trained: bool = True  # if not, the matrices' gradients are never made

    def reference(self, x: jax.Array, choices: jax.Array, shares: jax.Array, *weights: jax.Array) -> jax.Array:
        gate, up, down = (weight.astype(x.dtype) for weight in weights)
        weighed = jnp.where(choices[..., None] == jnp.arange(self.experts), shares[..., None], 0).sum(-2)
        hidden = self.activation(jnp.einsum("ble,xem->blxm", x, gate)) * jnp.einsum("ble,xem->blxm", x, up)
        return jnp.einsum("blxm,xme->ble", (hidden * weighed[..., None]).astype(x.dtype), down)

    def declared(
        self, chip: Chip, x: jax.Array, choices: jax.Array, shares: jax.Array, *weights: jax.Array
    ) -> jax.Array:
        kind = choose_kernel(chip, x.dtype)

        def kernel(signature: str, work: Callable[[_Costs], Work]) -> Kernel:
            def of_device(sizes: Mapping[str, int], cp: int) -> Work:
                room = Room(
                    sizes["b"] * sizes["l"], sizes["k"], self.experts, sizes.get(DEVICES, 1), self.capacity_factor
                )
                return work(_Costs(room, kind, sizes["e"], sizes["m"], x.dtype, self.is_trained))

            return Kernel(f"{kind} experts", signature, of_device, whole="ek", shares_out=("x", "k"))

        def forward(tokens: Tokens, weights: Matrices) -> tuple[jax.Array, Any]:
            gate, up, down = (weight.astype(x.dtype) for weight in weights)
            hidden = jax.ShapeDtypeStruct((*choices.shape, gate.shape[2]), x.dtype)
            opened = kernel(f"{_TOKENS},xem,xem->{_OPENED}", _Costs.open)([*tokens, gate, up], [hidden, hidden])
            opened = [checkpoint_name(own, WIDE_MATMUL) for own in opened]
            [y] = kernel(f"{_TOKENS},{_OPENED},xme->ble", _Costs.close)([*tokens, *opened, down], [like(x)])
            return y, (tokens, opened, weights)

        def backward(saved: Any, dy: jax.Array) -> tuple[Tokens, Matrices | None]:
            tokens, opened, weights = saved
            inputs = [*tokens, *opened, dy, *(weight.astype(x.dtype) for weight in weights)]
            signature = f"{_TOKENS},{_OPENED},ble,xem,xem,xme->ble,blk" + ",xem,xem,xme" * self.is_trained
            results = [like(own) for own in (x, shares, *(weights if self.is_trained else ()))]
            dx, dshares, *dweights = kernel(signature, _Costs.backward)(inputs, results)
            dtokens: Any = named(dx, *ROWS, "embed"), None, dshares
            return Tokens(*dtokens), Matrices(*dweights) if dweights else None

        return _result(with_gradient(forward, backward, Tokens(x, choices, shares), Matrices(*weights)))

    def sharded(
        self, mode: Sharded, x: jax.Array, choices: jax.Array, shares: jax.Array, *weights: jax.Array
    ) -> jax.Array:
        by_expert, by_ffn = mode.rules.spec((EXPERTS, _FFN))
        by_row, by_length = mode.rules.without(by_ffn).spec(ROWS)
        rows = by_row, by_length + tuple(axis for axis in by_expert if axis not in by_row + by_length)
        axes = mode.replica_rules.spec([EXPERTS])[0] + by_expert
        tokens = math.prod(mode.local_shape(x.shape[:2], rows))
        room = Room(tokens, choices.shape[2], self.experts, ways(axes, mode.mesh.shape), self.capacity_factor)
        assert mode.local_shape(weights[0].shape[:1], (by_expert,)) == (room.own_experts,)
        local = LocalExperts(room, self.activation, choose_kernel(mode.chip, x.dtype), self.is_trained)
        # The TPU's collectives may wait for all of the mesh, so there no group runs a round that another does not.
        in_step = mode.mesh.axis_names if mode.chip.platform == "tpu" else axes
        on_mesh = OnMesh(mode, local, Exchange(local, axes, in_step) if axes else None, rows, (by_expert, (), by_ffn))

        def backward(saved: Any, dy: jax.Array) -> tuple[Tokens, Matrices | None]:
            dtokens, dweights = on_mesh.backward(saved, pinned(dy))
            return dtokens._replace(rows=pinned(dtokens.rows), shares=pinned(dtokens.shares)), dweights

        pinned = partial(mode.pin, spec=(*mode.rules.spec(ROWS), ()))
        # A row of zeros gives zeros and has no gradient. An idle stage or an empty place of a pipeline has only such
        # rows, which would all choose the same experts, and keep every other stage waiting.
        is_idle = (x == 0).all(-1, keepdims=True) & (self.activation(jnp.float32(0)) == 0)
        choices = checkpoint_name(pinned(jnp.where(is_idle, NONE, choices)), CHOICES)
        given = Tokens(pinned(x), choices, pinned(shares)), Matrices(*weights)
        return _result(with_gradient(on_mesh.forward, backward, *given))


def _result(y: jax.Array) -> jax.Array:
    """Kept after the constraint, so that the backward pass never repeats the exchange or the reduction."""
    return checkpoint_name(named(y, *ROWS, "embed"), MATMUL)


@dataclass(frozen=True)
class _Costs:
    """Of one device, under a load that overflows no buffer."""

    room: Room
    kernel: str
    embed: int
    ffn: int
    dtype: jnp.dtype
    is_trained: bool

    def open(self) -> Work:
        return Work(
            matmuls=2 * (self._matmul(self.ffn, self.embed),),
            model_flops=2 * self._flops,
            moved_bytes=2 * (self._sent_bytes + self._seated_bytes(self.embed)),
            scratch_bytes=self._sent_bytes + self._seated_bytes(self.embed) + self._spare_bytes,
            kept_bytes=self._sent_bytes + self._spare_bytes,
            shared_out=self._exchanges(labels=2),
        )

    def close(self) -> Work:
        wide, narrow = self._seated_bytes(self.embed), self._seated_bytes(self.ffn)
        return Work(
            matmuls=(self._matmul(self.embed, self.ffn),),
            model_flops=self._flops,
            moved_bytes=3 * narrow + wide + 2 * self._sent_bytes,
            scratch_bytes=self._sent_bytes + self._spare_bytes + wide + max(narrow, self._sent_bytes),
            shared_out=self._exchanges(labels=0),
        )

    def backward(self) -> Work:
        wide, narrow = self._seated_bytes(self.embed), self._seated_bytes(self.ffn)
        experts, rows, _, _ = inward = self._matmul(self.embed, self.ffn)
        of_weights = 3 * self.is_trained * [(experts, self.embed, self.ffn, rows)]
        return Work(
            matmuls=(self._matmul(self.ffn, self.embed), inward, inward, *of_weights),
            gradient_flops=(3 * self._flops, 0, self._flops, self._flops, self._flops),
            moved_bytes=6 * narrow + 6 * wide + 4 * self._sent_bytes,
            scratch_bytes=self._sent_bytes + self._spare_bytes + 2 * wide + 2 * narrow,
            shared_out=self._exchanges(labels=0) + self._exchanges(labels=1),
        )

    @property
    def _flops(self) -> int:
        """Of the mathematics of one matrix."""
        return 2 * self.room.tokens * self.room.per_token * self.embed * self.ffn

    def _matmul(self, columns: int, inner: int) -> tuple[int, int, int, int]:
        """Megablox does only the rows that there are, with a tile twice over, but the fullest device sets the pace."""
        room = self.room
        rows = (
            room.seats
            if self.kernel == "batched"
            else max(room.seats, int(room.even_load + tile_bound(room.even_load)))
        )
        return room.own_experts, rows, columns, inner

    def _seated_bytes(self, width: int) -> int:
        rows = self.room.own_experts * self.room.seats if self.kernel == "batched" else self.room.arrivals
        return rows * width * self.dtype.itemsize

    @property
    def _spare_bytes(self) -> int:
        """The two hidden layers are declared with a row for each choice, and have one for each seat."""
        declared = self.room.tokens * self.room.per_token * self.ffn * self.dtype.itemsize
        return 2 * (self._seated_bytes(self.ffn) - declared)

    @property
    def _sent_bytes(self) -> int:
        return self.room.arrivals * self.embed * self.dtype.itemsize if self.room.devices > 1 else 0

    def _exchanges(self, labels: int) -> tuple[tuple[str, int], ...]:
        """That of the rows, and that of so many numbers for each."""
        each = (self.dtype.name, self._sent_bytes), ("float32", 4 * labels * self.room.arrivals)
        return each[: 2 if labels else 1] if self.room.devices > 1 else ()
