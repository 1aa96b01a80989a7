"""The optimizer of a config's `[optimizer]` table."""

from functools import partial
from typing import Any

import jax
import optax
from flax import nnx

from spmdplan.config.schema import Optimizer
from spmdplan.layout.axes import LAYERS
from spmdplan.model.matrix_optimizer import EachMatrix, MatrixOptimizer, on_one_device
from spmdplan.training import muon
from spmdplan.training.schedule import schedule_of


def optimizer_of(table: Optimizer, steps: int) -> Any:
    chain = partial(_chain, table, steps)
    return MatrixOptimizer(chain, muon.matrices_in, muon.matmuls) if table.name == "muon" else chain(on_one_device)


def _chain(table: Optimizer, steps: int, each_matrix: EachMatrix) -> Any:
    """The optimizer as a chain of named parts. Checkpoints store those names, so they must not change."""
    parts = {"clip": optax.clip_by_global_norm(table.clip_norm)} if table.clip_norm else {}
    if table.name == "adamw":
        parts["adam"] = optax.scale_by_adam(table.b1, table.b2, table.eps)
    if table.name == "muon":
        parts |= muon.parts_of(table, each_matrix)
    if table.weight_decay:
        parts["decay"] = optax.add_decayed_weights(table.weight_decay, _matrices)
    return optax.named_chain(*parts.items(), ("rate", optax.scale_by_learning_rate(schedule_of(table, steps))))


def _matrices(state: nnx.State) -> Any:
    """Which parameters decay. A stack of vectors is no matrix, and nor is a bias that is laid out by head.

    All of a model's stacks lie under `layers`.
    """

    def is_matrix(path: tuple[Any, ...], parameter: nnx.Param) -> Any:
        names = parameter.get_metadata().get("out_sharding") or (None,) * parameter.ndim
        is_stacked = path[0].key == LAYERS and len(names) == parameter.ndim
        in_layer = names[1:] if is_stacked else names
        sides = [name for name in in_layer if name != "head_dim"]
        return jax.tree.map(lambda _: len(sides) >= 2 and path[-1].key != "bias", parameter)

    return jax.tree.map_with_path(is_matrix, state, is_leaf=lambda node: isinstance(node, nnx.Variable))
