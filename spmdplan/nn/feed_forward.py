"""The tensor-parallel feed-forward, and the residual connection that it shares with attention."""

from collections.abc import Callable

import jax
from flax import nnx

from spmdplan.nn.linear import add_bias, combine, project
from spmdplan.nn.parameters import Scope
from spmdplan.nn.tokens import dropout
from spmdplan.ops.names import ROWS, named

Function = Callable[[jax.Array], jax.Array]


def residual(
    x: jax.Array, layer: Function, norm: Function, rate: float, keys: jax.Array | None, pre_norm: bool = True
) -> jax.Array:
    """`x + dropout(layer(norm(x)))`, or with post-norm `norm(x + dropout(layer(x)))`."""
    x = named(x, *ROWS, "embed")
    y = named(x + dropout(layer(norm(x) if pre_norm else x), rate, keys), *ROWS, "embed")
    return y if pre_norm else norm(y)


class FeedForward(nnx.Module):
    """A feed-forward layer with its norm, dropout and residual.

    Where `mlp` is split, the first matmul is split by column, and its bias with it, and the second by row.
    One reduction follows, and only then the second bias: added before, it would count once for each device.
    With `gated`, the activation is that of a second column-split matmul, and multiplies the first.
    `out_norm` is a second norm, of the layer's result before it is added to the stream.
    """

    def __init__(
        self,
        scope: Scope,
        hidden: int,
        ffn: int,
        *,
        norm: Function,
        activation: Function,
        gated: bool = False,
        bias: bool = True,
        pre_norm: bool = True,
        dropout: float = 0.0,
        std: float = 0.02,
        out_std: float = 0.02,
        out_norm: Function | None = None,
    ) -> None:
        self.norm = norm
        self.out_norm = out_norm
        self.gate = scope.normal("gate", std, embed=hidden, mlp=ffn) if gated else None
        self.gate_bias = scope.constant(0, mlp=ffn) if gated and bias else None
        self.up = scope.normal("up", std, embed=hidden, mlp=ffn)
        self.up_bias = scope.constant(0, mlp=ffn) if bias else None
        self.down = scope.normal("down", out_std, mlp=ffn, embed=hidden)
        self.down_bias = scope.constant(0, embed=hidden) if bias else None
        self.activation, self.pre_norm, self.dropout = activation, pre_norm, dropout

    def __call__(self, x: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        """`x` is `[batch, length, embed]` in the compute dtype, and `keys` holds a dropout key for each row."""
        return residual(x, self._layer, self.norm, self.dropout, keys, self.pre_norm)

    def _layer(self, x: jax.Array) -> jax.Array:
        if self.gate is None:
            [up] = project(x, self.up, wide=True)
            hidden = self.activation(add_bias(up, self.up_bias))
        else:
            gate, up = project(x, self.gate, self.up, wide=True)
            hidden = self.activation(add_bias(gate, self.gate_bias)) * add_bias(up, self.up_bias)
        y = add_bias(combine(hidden, self.down), self.down_bias)
        return y if self.out_norm is None else self.out_norm(y)
