"""The loss on held-out tokens."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import jax

from spmdplan.errors import DivergedError, InputError
from spmdplan.layout.rules import ceil_div
from spmdplan.model.tree import Weights
from spmdplan.runtime.program import Program
from spmdplan.training.feed import HeldOut, placed_batches


@dataclass(frozen=True)
class Evaluation:
    step: int  # of the checkpoint
    tokens: int  # that were predicted
    loss: float  # their mean, in nats

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"perplexity": self.perplexity}

    def __str__(self) -> str:
        loss = f"held-out loss {self.loss:.6f}, perplexity {self.perplexity:.2f}"
        return f"Step {self.step}: {loss}, over {self.tokens:,} tokens"


def evaluate(program: Program, params: Weights, held: HeldOut, step: int) -> Evaluation:
    count = jax.jit(lambda batch: (batch["targets"] >= 0).sum())
    planned = program.abstract_batch
    batch_count = ceil_div(held.count, planned["inputs"].shape[0])
    total, tokens = 0.0, 0
    for batch in placed_batches(held.row, range(batch_count), planned):
        loss, counted = program.loss(params, batch).item(), count(batch).item()
        total, tokens = total + loss * counted, tokens + counted
    if not tokens:
        raise InputError("no held-out document has a second token, so there is nothing to predict")
    if not math.isfinite(total):
        raise DivergedError(f'the held-out loss of step {step} is not finite; try train.precision = "fp32"')
    return Evaluation(step, tokens, total / tokens)
