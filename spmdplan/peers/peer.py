"""What all the other trainers have in common: none pads a layer or a head, and each trains AdamW on a whole model."""

import shlex
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from spmdplan.config.load import Config
from spmdplan.config.schema import shown
from spmdplan.errors import InputError, nearest_values
from spmdplan.layout.cluster import Hardware
from spmdplan.layout.rules import ceil_div, divisors
from spmdplan.layout.strategy import Strategy
from spmdplan.peers.decoder import Decoder
from spmdplan.peers.families import decoder_of
from spmdplan.planner.cost.pricing import Price
from spmdplan.planner.plan import Plan, for_trainer, report_of
from spmdplan.planner.search.limits import Limits
from spmdplan.report.plan_report import PlanReport
from spmdplan.report.units import size
from spmdplan.training.recipe import precision_of

_STATE = ("parameters", "optimizer", "gradients", "weight_copies")
_NOT_SETTINGS = (
    "train.jit",
    "train.stall_seconds",
    "data.text_field",
    "data.train_on",
    "data.chat_template",
)  # these go with the data


class Carried(NamedTuple):
    """Part of a command: its words, the config's keys that they answer for, and what the user must know."""

    words: Iterable[object] = ()
    keys: Iterable[str] = ()
    note: str | None = None


@dataclass(frozen=True)
class Peer(Limits, ABC):
    """One trainer, given one config."""

    key: ClassVar[str]
    name: ClassVar[str]
    version: ClassVar[str]  # whose source the names and the rules were read from
    command: ClassVar[str]  # that the arguments follow
    platforms: ClassVar[tuple[str, ...]] = ("gpu",)
    precisions: ClassVar[tuple[str, ...]] = ("bf16", "fp32")
    remats_by_layer = offloads = False

    config: Config
    hardware: Hardware
    model: Decoder
    precision: str
    length: int

    @classmethod
    def of(cls, config: Config, hardware: Hardware) -> Self:
        if hardware.platform not in cls.platforms:
            raise InputError(
                f"{cls.name} runs on GPUs, and the cluster's device is {hardware.name}; "
                'plan for MaxText, or set cluster.device to a GPU, such as "h100"'
            )
        whole = f"the arguments for {cls.name} are those of training a whole model with AdamW"
        if config.lora.rank:
            raise InputError(f"lora.rank = {config.lora.rank} asks for LoRA, and {whole}; remove [lora]")
        if config.optimizer.name != "adamw":
            raise InputError(f'optimizer.name = {config.optimizer.name!r}, and {whole}; use "adamw"')
        if config.parallel.rules:
            raise InputError(f"parallel.rules cannot be given to {cls.name}, which has rules of its own; remove them")
        if config.train.precision == "fp8":
            raise InputError(
                f'train.precision = "fp8" is a recipe of spmdplan\'s own, which {cls.name} lacks; use "bf16"'
            )
        if config.parallel.offload not in (None, "none"):
            raise InputError(f"parallel.offload cannot be given to {cls.name}; remove it")
        if (precision := precision_of(config, hardware)) not in cls.precisions:
            raise InputError(f'{cls.name} does not scale the loss for train.precision = {precision!r}; use "bf16"')
        length = config.data.seq_len
        peer = cls(config, hardware, decoder_of(config.model, length, cls.name), precision, length)
        peer.check_model()
        return peer

    @abstractmethod
    def check_model(self) -> None:
        """Refuses a model that the trainer would make into another."""

    @abstractmethod
    def parts(self, plan: PlanReport) -> Iterator[Carried]: ...

    def handed_over(self, plan: Plan) -> Plan:
        """The plan, with the arguments if it fits, and with notes on all that they leave out."""
        report = report_of(plan)
        strategy = report.strategy
        if strategy.remat != "none" and strategy.to_dict()["remat_layers"] < (strategy.stage_layers or 0):
            raise InputError(
                f"parallel.remat_layers cannot be given to {self.name}, unless it is all of them; remove it"
            )
        parts = list(self.parts(report)) if report.fits else []
        memory = report.memory
        more = self.headroom_bytes(Price(report.strategy, dict(memory.by_kind), {}))
        notes = [
            f"times and memory are those of spmdplan's runtime, and not {self.name}'s; the reserve includes "
            f"{size(more)}, an estimate of what {self.name} holds besides"
        ]
        if parts:
            notes += [f"the arguments are for {self.name} {self.version}, and follow `{self.command}`"]
            notes += [part.note for part in parts if part.note]
            if left := self._left_behind({key for part in parts for key in part.keys}):
                notes.append(f"not carried over to {self.name}: {', '.join(left)}")
        words = [str(word) for part in parts for word in part.words]
        for word in words:  # Quotes keep text from the shell, and not from the terminal.
            if any(unicodedata.category(character) == "Cc" for character in word):
                raise InputError(f"{shown(word)} holds a control character, which no argument may; rename it")
        if any(shlex.quote(word) != word for word in words):
            notes.append('some arguments are quoted, so a shell needs `eval "... $(spmdplan plan ...)"` to read them')
        return for_trainer(plan, self.key, words, notes)

    def _left_behind(self, carried: set[str]) -> list[str]:
        """The keys that differ from their defaults, and that no argument or note answers for."""
        carried = carried | {"data.seq_len", "train.global_batch", "train.precision", *_NOT_SETTINGS}
        return [
            f"{name}.{key}"
            for name, table in (("data", self.config.data), ("train", self.config.train))
            for key, field in type(table).model_fields.items()
            if getattr(table, key) != field.default and f"{name}.{key}" not in carried
        ]

    def for_length(self, length: int) -> Self:
        return replace(self, length=length)

    # For the refusals.

    def undivided(self, axes: str, ways: int, **sizes: int) -> str | None:
        """The refusal of the first of these keys of `[model]` that the axes cannot split evenly."""
        for key, value in sizes.items():
            if value % ways:
                working = nearest_values(ways, divisors(value))
                return f"{self.name} needs model.{key} = {value} to divide by {axes} = {ways}; use {axes} = {working}"
        return None

    def length_refusal(self, axes: str | None, ways: int) -> str | None:
        if self.length % ways == 0:
            return None
        working = nearest_values(self.length, [n * ways for n in (self.length // ways, self.length // ways + 1) if n])
        unit = f"{axes} = {ways}" if axes else ways
        return f"{self.name} needs data.seq_len = {self.length} to divide by {unit}; use {working}"

    def lacks(self, what: str, key: str, value: object, instead: str) -> str:
        return f"{self.name} has no {what}, so it cannot run parallel.{key} = {shown(value)}; use {instead}"

    # For the headroom.

    @property
    def itemsize(self) -> int:
        """Of an activation."""
        return 4 if self.precision == "fp32" else 2

    def rows_each(self, strategy: Strategy) -> int:
        """Of one microbatch, on one device."""
        return self.config.train.global_batch // (strategy.row_ways * strategy.microbatches)

    def tokens_each(self, strategy: Strategy) -> int:
        return self.rows_each(strategy) * self.length // strategy.cp

    def stage_parameters(self, strategy: Strategy) -> tuple[float, float]:
        """What a device of the last stage computes with, outside the experts and in them, if it has the whole head."""
        model, (dense, experts) = self.model, self.model.layer_parameters
        layers, tables = self.stage_layers(strategy), model.tables if strategy.pp == 1 else 1
        split: float = layers * (dense - model.hidden * model.latents) + tables * model.table_parameters
        if model.dense_layers:
            split += model.dense_layers * 3 * model.hidden * model.widths["ffn"] / strategy.pp
        routed = min(layers, model.layers - model.dense_layers)
        whole = layers * model.hidden * model.latents  # tp does not split the matrices that make latents
        return split / strategy.tp + whole, routed * experts / (strategy.tp * strategy.ep)

    def stage_layers(self, strategy: Strategy) -> int:
        """The most that a stage has."""
        return ceil_div(self.model.layers, strategy.pp * strategy.chunks) * strategy.chunks

    def layers_in_flight(self, strategy: Strategy) -> float:
        """How many runs of a layer the first stage holds the activations of, under the usual schedules."""
        pp, count = strategy.pp, strategy.microbatches
        if strategy.schedule == "gpipe" and pp > 1:
            return self.stage_layers(strategy) * count
        return self.stage_layers(strategy) * min(count, pp + (pp - 1) / strategy.chunks if strategy.chunks > 1 else pp)

    def keeps_experts_whole(self, strategy: Strategy) -> bool:
        """Whether, in our layout, tp shares out the experts as ep does."""
        experts = self.model.experts
        return bool(experts) and strategy.sequence_parallel and experts % (strategy.ep * strategy.tp) == 0


def beyond_our_state(price: Price, state_bytes: float) -> float:
    return max(0, state_bytes - sum(price.memory_bytes[kind] for kind in _STATE))


def flags(**values: object) -> list[object]:
    """`--a-name value` for each keyword. True gives the flag alone, and False or None nothing."""
    words: list[object] = []
    for name, value in values.items():
        if value is not None and value is not False:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    return words
