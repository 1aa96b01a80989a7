"""What a config trains: its model, loss and optimizer, in the form that `parallelize` takes."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from spmdplan.config.load import Config
from spmdplan.config.schema import Optimizer
from spmdplan.data.batches import positions_in_documents
from spmdplan.layout.axes import LAYERS
from spmdplan.report.plan_report import ModelDescription

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}


def precision_of(config: Config, platform: str) -> str:
    if config.train.precision != "auto":
        return config.train.precision
    return "fp32" if platform == "cpu" else "bf16"


def objective_of(config: Config, precision: str) -> dict[str, Any]:
    """The arguments of `Objective`."""
    model, stages = config.model, config.model.build.stages_for(config.model.sizes)
    tokens = jax.ShapeDtypeStruct((config.train.global_batch, config.data.seq_len), jnp.int32)
    fields = ["inputs", "targets", "positions"] if config.data.mask_documents else ["inputs", "targets"]
    return {
        "init": lambda key: model.build(model.sizes, key, DTYPES[precision]),
        "loss": stages.loss,
        "optimizer": optimizer_of(config.optimizer, config.train.steps or 1),
        "batch": dict.fromkeys(fields, tokens),
        "stages": stages,
        "gradient_dtype": DTYPES[config.train.gradient_dtype],
    }


def trial_batch(config: Config) -> dict[str, np.ndarray]:
    """Random tokens. They include the highest id, whose row of the table lies next to any padding."""
    vocab, shape = config.model.sizes.vocab, (config.train.global_batch, config.data.seq_len)
    rng = np.random.default_rng(0)
    inputs, targets = rng.integers(0, vocab, (2, *shape), np.int32)
    inputs[-1, -1] = targets[0, -1] = vocab - 1
    positions = positions_in_documents(rng.random(shape) < 4 / shape[1])
    return {"inputs": inputs, "targets": targets} | ({"positions": positions} if config.data.mask_documents else {})


def description_of(config: Config, precision: str) -> ModelDescription:
    model = config.model
    return ModelDescription(
        family=model.family,
        preset=model.preset,
        pretrained=model.pretrained,
        config=model.config,
        revision=model.revision,
        sizes=asdict(model.sizes),
        overridden=tuple(model.overridden),
        seq_len=config.data.seq_len,
        global_batch=config.train.global_batch,
        mask_documents=config.data.mask_documents,
        precision=precision,
        gradient_dtype=config.train.gradient_dtype,
    )


def schedule_of(table: Optimizer, steps: int, xp: Any = jnp) -> Callable[[Any], Any]:
    """The learning rate after `count` updates. With `xp=numpy` it runs on the host, and touches no device.

    Warm-up rises to `lr` at its last step, and so never wastes a step on a rate of zero. The decay starts from
    `lr` at the next step, and would reach `min_lr` one step after the last.
    """

    def rate(count: Any) -> Any:
        done = xp.clip((count - table.warmup_steps) / max(steps - table.warmup_steps, 1), 0, 1)
        left = {"cosine": (1 + xp.cos(np.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[table.decay]
        warming = table.lr * (count + 1.0) / max(table.warmup_steps, 1)
        return xp.where(count < table.warmup_steps, warming, table.lr * left + table.min_lr * (1 - left))

    return rate


def optimizer_of(table: Optimizer, steps: int) -> Any:
    """The optimizer as a chain of named parts. Checkpoints store those names, so they must not change."""
    parts = {"clip": optax.clip_by_global_norm(table.clip_norm)} if table.clip_norm else {}
    if table.name == "adamw":
        parts["adam"] = optax.scale_by_adam(table.b1, table.b2, table.eps)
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
