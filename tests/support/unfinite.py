"""A model that shows whatever a pipeline lets through from its idle stages and empty places."""

import jax
import jax.numpy as jnp
import numpy as np

import spmdplan
from support.tiny import pinned


def own_model(layers, rows, optimizer, **pins):
    """Neither GPT nor Llama, with no names; and its block is not finite on the zeros of an empty place."""

    def init(key):
        first, second, third = jax.random.split(key, 3)
        stack = jax.random.normal(second, (layers, 64, 64)) / 8
        return {"into": jax.random.normal(first, (8, 64)), "stack": stack, "out": jax.random.normal(third, (64,))}

    def block(weight, x, batch, keys):
        y = jnp.tanh(x @ weight)
        return x + y / jnp.linalg.norm(y, axis=-1, keepdims=True)

    stages = spmdplan.Stages(
        layers=lambda params: params["stack"],
        embed=lambda params, batch, keys: batch["x"] @ params["into"],
        block=block,
        head=lambda params, x, batch: jnp.mean((x @ params["out"] - batch["y"]) ** 2),
    )

    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=(rows, 8)).astype("f4"), "y": rng.normal(size=rows).astype("f4")}
    return spmdplan.parallelize(init, stages.loss, optimizer, batch, stages=stages, **pinned(**pins)), batch
