"""The tables of a config. docs/config.md describes every key."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model, model_validator

from spmdplan.config.values import (
    Amount,
    Flag,
    Listed,
    Real,
    Several,
    Share,
    Size,
    Text,
    Whole,
    checked,
    one_of,
    within,
)
from spmdplan.errors import InputError, suggest
from spmdplan.layout.axes import AXIS_NAMES, MESH_AXES
from spmdplan.layout.mesh import MAX_SIMULATED_DEVICES
from spmdplan.layout.strategy import MAX_VIRTUAL_STAGES, Offload, Remat, ScheduleName

Steps = Annotated[Whole, within(0, 2**31 - 1)]
Devices = Annotated[Whole, within(1, 2**20)]
Measure = Annotated[Real, within(1e-9, 10**9)]
Paths = Annotated[tuple[Text, ...], Listed, Field(min_length=1)]


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Source(Table):
    """Files that form one stream, and that stream's share of the rows."""

    path: Paths
    weight: Annotated[Real, within(1e-12, 10**15)] = 1.0


def _sources(value: Any) -> list[Any]:
    """Plain paths are one stream. Tables are a mixture of several."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    tables = [item for item in items if isinstance(item, Mapping)]
    if not items:
        raise ValueError("is an empty list; name a file, or leave the key out")
    if tables and (len(tables) < len(items) or any(table.keys() != {"path", "weight"} for table in tables)):
        raise ValueError('must hold only paths, or only tables such as {path = "books", weight = 2}')
    return tables or [{"path": items}]


class Data(Table):
    seq_len: Size
    path: Annotated[tuple[Source, ...], BeforeValidator(_sources)] | None = None
    tokenizer: Text | None = None
    text_field: Text | None = None
    shuffle: Flag = True
    mask_documents: Flag = False
    end_id: Annotated[Whole, within(0, 2**24)] | None = None
    synthetic: Flag = False
    eval_path: Paths | None = None
    eval_fraction: Share = 0.0
    train_on: Annotated[str, one_of("responses", "all")] = "responses"
    chat_template: Text | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.synthetic and (self.path or self.eval_fraction):
            key = "path unread" if self.path else "eval_fraction unused"
            raise ValueError(f"data.synthetic = true would leave data.{key}; remove one of them")
        if self.eval_path and self.eval_fraction:
            raise ValueError("data.eval_path and data.eval_fraction both say what is held out; remove one of them")
        if self.eval_fraction == 1:
            raise ValueError("data.eval_fraction = 1 leaves nothing to train on; use a share such as 0.01")
        return self


GradientDtype = Annotated[str, one_of("fp32", "bf16", bfloat16="bf16", float32="fp32")]


class Gradients(Table):
    """The one key of `[train]` that `parallelize` takes."""

    gradient_dtype: GradientDtype


class Train(Table):
    global_batch: Size
    steps: Annotated[Whole, within(1, 2**31 - 1)] | None = None
    precision: Annotated[
        str,
        one_of("auto", "bf16", "fp16", "fp32", "fp8", bfloat16="bf16", float16="fp16", float32="fp32", float8="fp8"),
    ] = "auto"
    gradient_dtype: GradientDtype = "fp32"
    seed: Annotated[Whole, within(0, 2**32 - 1)] = 0
    out: Text | None = None
    save_every: Steps = 1000
    keep: Annotated[Whole, within(1, 2**31 - 1)] = 3
    stall_seconds: Amount = 1800.0
    jit: Flag = True
    eval_every: Steps = 0
    z_loss: Amount = 0.0
    tensorboard: Flag = False
    wandb: Text | None = None
    profile_steps: Annotated[tuple[Annotated[Whole, within(1, 2**31 - 1)], ...], Listed] = ()

    @model_validator(mode="after")
    def _profiles_a_range(self) -> Self:
        if len(self.profile_steps) > 2 or sorted(self.profile_steps) != list(self.profile_steps):
            raise ValueError("train.profile_steps must be one step, or the first and the last, such as [10, 12]")
        return self


class Optimizer(Table):
    name: Annotated[str, one_of("adamw", "sgd", "muon")] = "adamw"
    lr: Amount = 3e-4
    min_lr: Amount = 0.0
    warmup_steps: Steps = 0
    decay: Annotated[str, one_of("cosine", "linear", "constant", "wsd")] = "cosine"
    decay_steps: Steps | None = None
    b1: Share = 0.9
    b2: Share = 0.95
    eps: Annotated[Real, within(1e-30, 1)] = 1e-8
    weight_decay: Amount = 0.1
    clip_norm: Amount = 1.0

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.min_lr > self.lr and self.decay != "constant":
            raise ValueError(f"optimizer.min_lr = {self.min_lr} is above optimizer.lr; use at most {self.lr}")
        if self.decay_steps is not None and self.decay != "wsd":
            raise ValueError('optimizer.decay_steps is for optimizer.decay = "wsd"; set that, or remove it')
        for key in ("b1", "b2"):
            if getattr(self, key) == 1:
                raise ValueError(f"optimizer.{key} = 1 never takes in a gradient; use less, such as 0.999")
        return self


class Lora(Table):
    """With no `rank`, all of the model is trained."""

    rank: Annotated[Whole, within(1, 2**16)] | None = None
    alpha: Measure | None = None
    targets: Annotated[tuple[Text, ...], Several, Field(min_length=1)] | None = None

    @property
    def scale(self) -> float:
        """What an adapter's product is multiplied by."""
        return self.alpha / self.rank if self.alpha and self.rank else 2.0

    @model_validator(mode="after")
    def _has_a_rank(self) -> Self:
        if self.rank is None and (self.alpha or self.targets):
            key = "alpha" if self.alpha else "targets"
            raise ValueError(f"lora.{key} needs lora.rank, such as 16; without one, all of the model is trained")
        return self


def _prices(value: Any) -> float | dict[str, float]:
    if not isinstance(value, Mapping):
        return checked(Amount, value, "")
    return {str(kind): checked(Amount, price, f"has a price for {kind} that ") for kind, price in value.items()}


# The keys of `[cluster]` that change its hardware file's.
DEVICE_KEYS = ("devices_per_node", "network_gbit", "memory_gib", "host_memory_gib", "host_gb_per_second")


class ClusterTable(Table):
    device: Text = "auto"
    devices: Devices | None = None
    simulated_devices: Annotated[Whole, within(1, MAX_SIMULATED_DEVICES)] | None = None
    devices_per_node: Devices | None = None
    network_gbit: Measure | None = None
    memory_gib: Measure | None = None
    host_memory_gib: Measure | None = None
    host_gb_per_second: Measure | None = None
    price_per_hour: Annotated[float | dict[str, float], BeforeValidator(_prices)] | None = None


_AXIS_KEYS: dict[str, Any] = dict.fromkeys(AXIS_NAMES, (Devices | None, None))
_AxisPins: Any = create_model("AxisPins", __base__=Table, **_AXIS_KEYS)


class Pins(_AxisPins):
    """`[parallel]`: a key for each mesh axis, and those below. Whatever is None, the planner chooses."""

    zero: Annotated[Whole, within(0, 3)] | None = None
    sequence_parallel: Flag | None = None
    microbatches: Size | None = None
    remat: Annotated[Remat, one_of("none", "selective", "full")] | None = None
    schedule: Annotated[ScheduleName, one_of("1f1b", "gpipe")] | None = None
    virtual_stages: Annotated[Whole, within(1, MAX_VIRTUAL_STAGES)] | None = None
    remat_layers: Steps | None = None
    offload: Annotated[Offload, one_of(*get_args(Offload))] | None = None
    rules: dict[str, Annotated[tuple[Annotated[str, one_of(*MESH_AXES)], ...], Listed]] = Field(default={})

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes of the pinned mesh axes, in mesh order."""
        return {axis: size for axis in MESH_AXES if (size := getattr(self, axis))}

    @model_validator(mode="after")
    def _has_no_third_stage(self) -> Self:
        if self.zero == 3:
            raise ValueError("parallel.zero = 3 is called fsdp here; pin parallel.fsdp, or use zero = 2")
        return self


class Sampling(Table):
    tokens: Annotated[Whole, within(1, 2**20)]
    temperature: Amount
    seed: Annotated[Whole, within(0, 2**32 - 1)]


class Export(Table):
    dtype: Annotated[str, one_of("float32", "bfloat16", "float16", fp32="float32", bf16="bfloat16", fp16="float16")]


TABLES: dict[str, type[Table]] = {
    "data": Data,
    "train": Train,
    "optimizer": Optimizer,
    "lora": Lora,
    "cluster": ClusterTable,
    "parallel": Pins,
}

# Other trainers keep these in other tables, under many names.
_BY_WORD = {
    "expert_parallel": "parallel.ep",
    "expert_model_parallel": "parallel.ep",
    "offload": "parallel.offload",
    "recompute_num_layers": "parallel.remat_layers",
    "balance": "model.balance_loss",
    "aux_loss": "model.balance_loss",
    "capacity_factor": "model.capacity_factor",
    "target_modules": "lora.targets",
    "lora_alpha": "lora.alpha",
    "lora_r": "lora.rank",
    "eval_steps": "train.eval_every",
    "eval_interval": "train.eval_every",
}

T = TypeVar("T", bound=BaseModel)


def read_table(name: str, schema: type[T], values: Any) -> T:
    """Validates one table, with an error that names the key and says what would work."""
    if not isinstance(values, Mapping):
        raise InputError(f"{name} = {shown(values)} must be a table, [{name}]")
    try:
        return schema.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        # A misspelt key is also a missing one, and the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = ".".join(dict.fromkeys(part for part in (name, *first["loc"]) if part and isinstance(part, str)))
        problem = str(first.get("ctx", {}).get("error", ""))
        if first["type"] == "extra_forbidden":
            problem = unknown_key(str(first["loc"][0]), name, schema.model_fields)
        elif first["type"] == "missing":
            problem = f"{key} is required"
        elif first["loc"] or not problem:
            problem = f"{key} = {shown(first['input'])} {problem or 'is not valid: ' + first['msg'].lower()}"
        raise InputError(problem) from None


def unknown_key(key: str, table: str, known: Iterable[str]) -> str:
    """A key of another table is more likely misplaced than misspelt."""
    homes = [name for name, schema in TABLES.items() if key in schema.model_fields]
    advice = f"did you mean {homes[0]}.{key}?" if homes else suggest(key, known, f"{table}." if table else "")
    if table not in ("", "model") and (meant := next((ours for word, ours in _BY_WORD.items() if word in key), None)):
        advice = f"did you mean {meant}?"
    if (table, key) == ("lora", "r"):
        advice = "did you mean lora.rank?"
    return f"{table}.{key} is not a key; {advice}" if table else f"{key} is not a table; {advice}"


def shown(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
