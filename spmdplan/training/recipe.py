"""What a config trains: its model, loss and optimizer, in the form that `parallelize` takes."""

from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spmdplan.config.load import Config
from spmdplan.data.batches import positions_in_documents
from spmdplan.errors import InputError
from spmdplan.layout.cluster import Hardware
from spmdplan.model.stages import Stages, parts_of
from spmdplan.nn.language_model import add_z_loss
from spmdplan.nn.linear import with_fp8_blocks
from spmdplan.nn.lora import without_updates
from spmdplan.report.plan_report import LoraDescription, ModelDescription
from spmdplan.storage.lora_base import adapters_of
from spmdplan.training.optimizer import optimizer_of

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16, "fp8": jnp.bfloat16}


def precision_of(config: Config, hardware: Hardware) -> str:
    precision, is_cpu = config.train.precision, hardware.platform == "cpu"
    if precision == "fp8" and not (hardware.has_fp8 or is_cpu):
        raise InputError(
            f'train.precision = "fp8" needs an NVIDIA GPU from Ada or Hopper on, and {hardware.name} has no fp8 '
            'matmuls that spmdplan can use; use "bf16"'
        )
    return precision if precision != "auto" else "fp32" if is_cpu else "bf16"


def objective_of(config: Config, precision: str) -> dict[str, Any]:
    """The arguments of `Objective`. An fp8 config keeps its scales in any precision, and in "fp32" rounds nothing."""
    model, stages = config.model, config.model.build.stages_for(config.model.sizes)
    adapters, dtype = adapters_of(config), DTYPES[precision]
    if adapters:
        stages = without_updates(stages)
    if config.train.z_loss:
        stages = add_z_loss(stages, config.train.z_loss)
    if config.train.precision == "fp8":
        stages = with_fp8_blocks(parts_of(stages) if isinstance(stages, Stages) else stages)

    def init(key: jax.Array) -> Any:
        plain = model.build(model.sizes, key, dtype)
        return adapters.added_to(plain, key, dtype) if adapters else plain

    tokens = jax.ShapeDtypeStruct((config.train.global_batch, config.data.seq_len), jnp.int32)
    fields = ["inputs", "targets", "positions"] if config.data.mask_documents else ["inputs", "targets"]
    return {
        "init": init,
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
        lora=_lora_description(config),
    )


def _lora_description(config: Config) -> LoraDescription | None:
    if not (adapters := adapters_of(config)):
        return None
    return LoraDescription(adapters.rank, adapters.scale * adapters.rank, adapters.targets)
