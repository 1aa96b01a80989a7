"""A LoRA run's weights for export: merged into their base, or alone and as PEFT names them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spmdplan.data.hub import hub_file, is_local
from spmdplan.errors import InputError
from spmdplan.nn.hub import HubTensor
from spmdplan.nn.lora import SECOND, Adapters, first_factor, module_of, short_name
from spmdplan.storage.lora_base import adapted_tree, adapters_of
from spmdplan.storage.portable import PARAMS
from spmdplan.storage.stored_run import StoredRun
from spmdplan.storage.tensor_files import Arrays

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def merged(stored: StoredRun, moved_to: str | None) -> Arrays:
    """The adapters are added in float32 to the base as its files have it, whatever precision the run had."""
    config = stored.config()
    adapters = adapters_of(config)
    assert adapters is not None
    tree = adapted_tree(config.model, adapters)
    shapes = {path: leaf.shape for path, leaf in tree.leaves.items()}
    base = stored.base(shapes, moved_to)
    tensor_of = {path: tensor for tensor in adapters.chosen(tree.model({})) for path in tensor.paths}

    def read(path: str, *layer: int) -> np.ndarray:
        weight = base.read(path, *layer).astype(np.float32)
        if not (tensor := tensor_of.get(path)):
            return weight
        a, b = (stored.reader.read(PARAMS + own, *layer) for own in (first_factor(tensor), path + SECOND))
        experts = weight.shape[: tensor.depth - 1]
        change = a.reshape(*experts, -1, adapters.rank) @ b.reshape(*experts, adapters.rank, -1)
        return weight + np.float32(adapters.scale) * change.reshape(weight.shape)

    return Arrays({plain: shapes[path].shape for path, plain in base.paths.items()}, read)


def adapter(stored: StoredRun, moved_to: str | None) -> tuple[list[HubTensor], Arrays, dict[str, Any]]:
    """PEFT's tensors, the arrays that they are made of, and its config. The base is not read."""
    config, reader, record = stored.config(), stored.reader, stored.reader.about["base"]
    adapters = adapters_of(config)
    assert adapters is not None
    if not record["source"]:
        raise InputError(f"{stored.folder.path} has no model.pretrained for PEFT to load it on; leave out --adapter")
    if moved_to and is_local(moved_to):
        moved_to = str(hub_file(moved_to, "config.json").parent.absolute())
    model = adapted_tree(config.model, adapters).model({})
    adapters = replace(adapters, targets=_peft_targets(adapters, adapters.chosen(model)))
    chosen = adapters.chosen(model)
    if any(type(tensor) is not HubTensor for tensor in chosen):
        raise InputError(f"{config.model.family} stores its matrices in a way of its own; leave out --adapter")
    shapes = {path: leaf.shape.shape for path, leaf in adapted_tree(config.model, adapters).leaves.items()}

    def read(path: str, layer: int) -> np.ndarray:
        is_trained = PARAMS + path in reader.about["arrays"]
        return reader.read(PARAMS + path, layer) if is_trained else np.zeros(shapes[path][1:], np.float32)

    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": moved_to or record["source"],
        "revision": None if moved_to else record["commit"],
        "r": adapters.rank,
        "lora_alpha": _whole_if_can_be(config.lora.alpha or 2 * adapters.rank),
        "lora_dropout": 0.0,
        "target_modules": sorted(adapters.targets or ()),
        "fan_in_fan_out": not chosen[0].transposed,
        "bias": "none",
        "inference_mode": True,
    }
    return [factor for tensor in chosen for factor in _factors(tensor)], Arrays(shapes, read), settings


def _peft_targets(adapters: Adapters, trained: Sequence[HubTensor]) -> tuple[str, ...]:
    """PEFT loads the adapters of an expert's gate or up only with those of its other matrices, which get zeros."""
    is_joined = any(tensor.fused and tensor.fused.parts > 1 for tensor in trained)
    partners = [own for own in adapters.matrices if is_joined and own.fused and own not in trained]
    return tuple({*(adapters.targets or map(short_name, trained)), *map(short_name, partners)})


def _factors(tensor: HubTensor) -> list[HubTensor]:
    name, layers = f"base_model.model.{module_of(tensor)}", tensor.layers
    first = HubTensor(f"{name}.lora_A.weight", (first_factor(tensor),), tensor.row_dimensions, True, layers)
    return [first, HubTensor(f"{name}.lora_B.weight", tuple(path + SECOND for path in tensor.paths), 1, True, layers)]


def _whole_if_can_be(number: float) -> float:
    return int(number) if number == int(number) else number
