"""One layer's forward and backward passes as two functions, which may run in different loops."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from spmdplan.model.keys import Given
from spmdplan.model.parts import Aux, Stream, side_loss
from spmdplan.model.stacks import BlockFunction
from spmdplan.model.tree import Weights

Residuals = list[jax.Array]


class SplitVjp:
    """The forward pass keeps only what is not among the backward pass's own arguments, so it keeps no weight."""

    def __init__(self, layer: Callable[..., tuple[Stream, list[Aux]]]) -> None:
        self._layer = layer

    def forward(self, weights: Weights, x: Stream, batch: Any, keys: jax.Array) -> tuple[Stream, Residuals, list[Aux]]:
        def layer(weights: Weights, x: Stream) -> tuple[Any, list[Aux]]:
            y, aux = self._layer(weights, x, batch, keys)
            return (y, side_loss(aux)), aux

        (y, _), pullback, aux = jax.vjp(layer, weights, x, has_aux=True)
        leaves, self._structure = jax.tree.flatten(pullback)
        given = jax.tree.leaves((weights, batch, keys))
        known = {id(leaf): index for index, leaf in enumerate(given)}
        kept = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer) and id(leaf) not in known}
        known |= {identity: len(given) + index for index, identity in enumerate(kept)}
        # Each leaf is a position among the arguments and the residuals, or else a constant.
        self._sources = [(known[id(leaf)], None) if id(leaf) in known else (None, leaf) for leaf in leaves]
        return y, list(kept.values()), aux

    def backward(
        self, weights: Weights, kept: Residuals, dy: Stream, dside: jax.Array | None, batch: Any, keys: jax.Array
    ) -> tuple[Weights, Stream]:
        """`dside` is the gradient of the side loss, or None if the layer has none."""
        values = [*jax.tree.leaves((weights, batch, keys)), *kept]
        leaves = [constant if index is None else values[index] for index, constant in self._sources]
        return jax.tree.unflatten(self._structure, leaves)((dy, dside))


def on_row_pieces(block: BlockFunction, parts: int) -> BlockFunction:
    """Splits a replica's rows into that many pieces, and runs the block on each."""

    def run(weights: Weights, stream: Stream, batch: Any, keys: Any) -> tuple[Stream, Aux]:
        by_row, whole = ((stream, batch), (keys,)) if isinstance(keys, Given) else ((stream, batch, keys), ())
        size = len(jax.tree.leaves(by_row)[0]) // parts
        cuts = (jax.tree.map(lambda x, at=part * size: x[at : at + size], by_row) for part in range(parts))
        streams, aux = zip(*(block(weights, *cut, *whole) for cut in cuts))
        return jax.tree.map(lambda *x: jnp.concatenate(x), *streams), jax.tree.map(lambda *x: sum(x) / parts, *aux)

    return run if parts > 1 else block
