"""Tiny models and configs."""

import math
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import spmdplan
from spmdplan.layout.cluster import hardware_text, known_hardware
from spmdplan.nn import LANGUAGE_MODEL_STAGES
from spmdplan_models.gpt import GPT
from spmdplan_models.llama import Llama

ROOT = Path(__file__).parents[2]
AXES = ("dp", "fsdp", "tp", "cp", "pp", "ep")
PLAIN = dict.fromkeys(AXES, 1) | {
    "zero": 0, "sequence_parallel": False, "microbatches": 1, "remat": "none", "virtual_stages": 1
}  # fmt: skip


def hardware_file(name="cpu", **changes):
    """A copy of a known hardware file, in the test's folder."""
    path = Path("hardware.toml").resolve()
    path.write_text(hardware_text(known_hardware()[name].model_copy(update=changes), "A test's.", {}))
    return str(path)


def pinned(device="cpu", **pins):
    """A whole layout, and the cluster that it fills."""
    pins = PLAIN | pins
    return pins | {"cluster": {"device": device, "devices": math.prod(pins[axis] for axis in AXES)}}


@dataclass(frozen=True)
class Tiny:
    family: str
    layers: int = 2
    hidden: int = 32
    heads: int = 4
    kv_heads: int = 2
    ffn: int = 48
    vocab: int = 64
    tied: bool | None = None
    rows: int = 16
    length: int = 16
    dtype: str = "float32"

    def init(self, key):
        """Biases and scales are moved off 0 and 1, where a fault in their use would not show."""
        build = {"gpt": GPT, "llama": Llama}[self.family]
        sizes = {name: getattr(self, name) for name in ("layers", "hidden", "heads", "ffn", "vocab")}
        sizes |= {"kv_heads": self.kv_heads} if self.family == "llama" else {}
        sizes |= {} if self.tied is None else {"tie_embeddings": self.tied}
        model = build(build.sizes_type(**sizes, head_dim=8, dropout=0.1).checked(self.length), key, self.dtype)

        def moved(x):
            steps = sum(jax.lax.broadcasted_iota(jnp.int32, x.shape, i) * (3 + 2 * i) for i in range(x.ndim))
            return jnp.where(x.min() == x.max(), x + (steps % 7 - 3) / 32, x)

        return jax.tree.map(moved, model)

    def batch(self):
        """Rows count very different numbers of targets, and one counts none."""
        rng, shape = np.random.default_rng(0), (self.rows, self.length)
        inputs, targets = rng.integers(0, self.vocab, (2, *shape), np.int32)
        inputs[-1, 0] = targets[-1, 0] = self.vocab - 1
        mask = rng.random(shape) < np.linspace(0, 1, self.rows)[:, None]
        return {"inputs": inputs, "targets": targets, "mask": mask}

    def job(self, optimizer, **pins):
        stages = LANGUAGE_MODEL_STAGES
        return spmdplan.parallelize(self.init, stages.loss, optimizer, self.batch(), stages=stages, **pinned(**pins))


def config(**tables):
    """A config that trains in a moment. Each table given is laid over its defaults."""
    base = {
        "model": {"family": "llama", "layers": 2, "hidden": 32, "heads": 4, "ffn": 48, "vocab": 256},
        "data": {"seq_len": 16},
        "train": {"steps": 3, "global_batch": 8},
        "cluster": {"device": "cpu", "devices": 1},
    }
    return {name: base.get(name, {}) | tables.get(name, {}) for name in {**base, **tables}}


def preset(name, devices, rows, length=4096, device="h100", cluster=None, **pins):
    return {
        "model": {"preset": name},
        "data": {"seq_len": length},
        "train": {"global_batch": rows},
        "cluster": {"device": device, "devices": devices, **(cluster or {})},
        "parallel": pins,
    }
