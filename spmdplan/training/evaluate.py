"""The loss on held-out tokens."""

import math
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import jax

from spmdplan.config.load import Config
from spmdplan.errors import DivergedError, InputError
from spmdplan.layout.rules import ceil_div
from spmdplan.model.objective import Objective
from spmdplan.model.tree import Weights
from spmdplan.runtime.program import Program
from spmdplan.training.feed import HeldOut, placed_batches
from spmdplan.training.recipe import objective_of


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
    loss, tokens = _mean(_batch_losses(program.loss, program.abstract_batch, params, held))
    if not math.isfinite(loss):
        raise DivergedError(f'the held-out loss of step {step} is not finite; try train.precision = "fp32"')
    return Evaluation(step, tokens, loss)


class Evaluator:
    """Evaluates a run as it trains. It reads the weights where they lie, so it holds no copy of them."""

    def __init__(self, config: Config, precision: str, program: Program, held: HeldOut) -> None:
        self._every, self._last, self._held = config.train.eval_every, config.train.steps, held
        if config.model.sizes.dropout:
            model = replace(config.model, sizes=replace(config.model.sizes, dropout=0.0))
            objective = Objective(**objective_of(replace(config, model=model), precision))
            program = Program(objective, program.layout, program.mesh)
        self._planned = program.abstract_batch
        # Compiled now, so that a failure costs no steps.
        self._loss = program.loss.lower(program.abstract_state.params, self._planned).compile()

    def is_due(self, step: int) -> bool:
        return step % self._every == 0 or step == self._last

    def __call__(self, params: Weights, must_stop: Callable[[], object]) -> dict[str, Any]:
        """The fields for a step's line, or none if `must_stop` says so before the end."""
        losses = []
        with jax.disable_jit(False), closing(_batch_losses(self._loss, self._planned, params, self._held)) as batches:
            for own in batches:
                if must_stop():
                    return {}
                losses.append(own)
        loss, tokens = _mean(losses)
        return {"eval_loss": loss if math.isfinite(loss) else None, "eval_tokens": tokens}


def _batch_losses(
    loss: Callable[[Weights, Any], jax.Array], planned: Any, params: Weights, held: HeldOut
) -> Generator[tuple[float, int], None, None]:
    """Each batch's mean loss, and how many tokens it predicts."""
    numbers = range(ceil_div(held.count, planned["inputs"].shape[0]))
    with closing(placed_batches(held.row, numbers, planned)) as batches:
        for batch in batches:
            yield loss(params, batch).item(), _counted(batch["targets"]).item()


@jax.jit
def _counted(targets: jax.Array) -> jax.Array:
    return (targets >= 0).sum()


def _mean(losses: Iterable[tuple[float, int]]) -> tuple[float, int]:
    total, tokens = 0.0, 0
    for loss, counted in losses:
        total, tokens = total + loss * counted, tokens + counted
    if not tokens:
        raise InputError("no held-out document has a second token, so there is nothing to predict")
    return total / tokens, tokens
