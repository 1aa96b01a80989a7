"""The training step, from a state and a batch to the next state.

Besides the optimizer's, a model has three kinds of state. Its *masters* are its weights as they are stored, without
their padding. *Block state* is among those, and a block's `update` changes it. *Carried* arrays, such as batch
statistics, are whole on every device, and the loss itself changes them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from spmdplan.layout.layout import Layout
from spmdplan.model.objective import Objective, SideResults, takes_extra_arguments
from spmdplan.model.parts import all_aux, with_side_losses
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded
from spmdplan.runtime.cotangent import Cotangent, nominal_weight
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.joining import whole_batch_aux
from spmdplan.runtime.loss_scale import next_loss_scale
from spmdplan.runtime.pipeline import Pipeline, Totals
from spmdplan.runtime.replicas import Replicas
from spmdplan.runtime.state import State, StateLayout
from spmdplan.runtime.weights import moved_for_step

Metrics = dict[str, Any]


class Pass(NamedTuple):
    """One batch, forward and backward."""

    loss: jax.Array
    gradients: Weights
    side_results: SideResults
    exit_loss: jax.Array | None  # the loss without the blocks' side losses, if they have any


class Step:
    def __init__(self, objective: Objective, layout: Layout, mode: Sharded, state_layout: StateLayout) -> None:
        self._objective, self._layout, self._mode, self._state_layout = objective, layout, mode, state_layout
        self._replicas = Replicas(layout, mode)

    def run(self, state: State, batch: Any) -> tuple[State, Metrics]:
        key = _key_of_step(state)

        def pass_at(weights: Weights) -> Pass:
            stored = state.params | self._state_layout.pad_params(weights)
            return self.both_ways(stored, state.carried, batch, key, state.loss_scale)

        result = pass_at({})
        norm = jnp.sqrt(sum(jnp.square(x).sum() for x in result.gradients.values()))
        metrics: Metrics = {"loss": result.loss, "grad_norm": norm}
        if result.exit_loss is not None:
            metrics["exit_loss"] = result.exit_loss

        aux, updated = result.side_results
        block_state = self._state_layout.in_step_order({path: updated[path] for path in self._objective.block_state})
        carried = state.carried | {path: updated[path] for path in self._objective.updated}
        finite = jnp.isfinite(norm)

        def unless_skipped(after: Any, before: Any) -> Any:
            """Under loss scaling, a step that overflows changes nothing but the scale."""
            return jax.tree.map(partial(jnp.where, finite), after, before) if self._layout.loss_scaling else after

        def update(masters: Weights, moments: Any) -> tuple[Weights, Any]:
            trained, new_moments = self._optimize(masters, moments, result, pass_at)
            return unless_skipped((masters | trained | block_state, new_moments), (masters, moments))

        params, moments = self._state_layout.updated(state, update)
        carried, scale, steady_steps = unless_skipped(carried, state.carried), state.loss_scale, state.steady_steps
        if self._layout.loss_scaling:
            metrics |= {"loss_scale": scale, "skipped": ~finite}
            scale, steady_steps = next_loss_scale(scale, steady_steps, finite)

        metrics = {name: self._mode.pin(x, ()) for name, x in metrics.items()}
        if jax.tree.leaves(aux):
            metrics["aux"] = aux
        return State(params, moments, carried, state.step + 1, state.key, scale, steady_steps), metrics

    def evaluate(self, state: State, batch: Any) -> Metrics:
        """The loss and aux that `run` would give. Nothing reads the gradients, so the compiler drops their work."""
        loss, _, (aux, _), _ = self.both_ways(state.params, state.carried, batch, _key_of_step(state), state.loss_scale)
        return {"loss": self._mode.pin(loss, ())} | ({"aux": aux} if jax.tree.leaves(aux) else {})

    def both_ways(self, stored: Weights, carried: Weights, batch: Any, key: jax.Array, scale: jax.Array) -> Pass:
        """Moves the weights, cuts the batch, runs the ticks forward and backward, and adds up their results."""
        objective, layout, replicas = self._objective, self._layout, self._replicas
        objective.forget_traces()
        # A gradient's magnitude matters to float16, and to a custom derivative that is not linear, as one that clips.
        magnitude_matters = layout.loss_scaling or not layout.has_linear_backward
        cotangent = Cotangent(
            scale=scale if magnitude_matters else None,
            nominal=nominal_weight(objective.batch),
            parts=layout.strategy.microbatches * replicas.count,
        )

        held = moved_for_step(stored, self._state_layout.shapes, layout.routes, self._mode)
        # Op by op, plain autodiff runs the layers where it can, so that a debugger sees their values.
        has_plain_blocks = objective.stacks and not layout.blocks_give_aux and not objective.block_state
        is_plain = (
            self._mode.eager and layout.strategy.pp == 1 and has_plain_blocks and not layout.strategy.offloads_state
        )
        model = objective.as_one_part() if is_plain else objective
        totals = Pipeline(model, replicas, held, replicas.cut(model, batch, key, carried), cotangent).run(carried)

        of_exit = jax.tree.map(jnp.sum, totals.loss)
        loss = with_side_losses(of_exit, totals.block_aux)
        mean, gradients = cotangent.finish(loss, GradientSums(replicas).finish(totals.gradient_sums))
        exit_loss = None if loss is of_exit else cotangent.finish(of_exit, None)[0]
        trained = {path: gradients[path] for path in objective.trained}
        return Pass(mean, trained, self._side_results(stored, totals), exit_loss)

    def _side_results(self, stored: Weights, totals: Totals) -> SideResults:
        """The whole batch's aux, and the new state in the model's own shapes."""
        objective, exit_aux, updated = self._objective, totals.exit_aux, totals.updated
        if self._layout.exit_gives_aux:
            exit_aux = whole_batch_aux(exit_aux, objective.exit_aux_shapes(), self._layout)
        if objective.block_state:
            stacks = {path: self._state_layout.to_model(path, stored[path]) for path in objective.stacked}
            updated = updated | objective.new_block_state(stacks, totals.block_aux)
        block_aux = jax.tree.map(lambda x: self._mode.pin(x, ()), totals.block_aux)  # so that every host can read it
        return SideResults(all_aux(exit_aux, block_aux), updated)

    def _optimize(
        self, masters: Weights, moments: Any, result: Pass, pass_at: Callable[[Weights], Pass]
    ) -> tuple[Weights, Any]:
        """The new trained weights and moments. Some optimizers also take the loss, or a function that gives it."""
        objective = self._objective

        @jax.custom_jvp
        def value_fn(tree: Any) -> jax.Array:
            return pass_at(objective.flat(tree)).loss

        @value_fn.defjvp
        def _(primals: tuple[Any], tangents: tuple[Any]) -> tuple[jax.Array, jax.Array]:
            nearby, along = pass_at(objective.flat(*primals)), objective.flat(*tangents)
            return nearby.loss, sum(((x * along[path]).sum() for path, x in nearby.gradients.items()), jnp.float32(0))

        tree = objective.tree(masters)
        grad = objective.tree({path: x.astype(masters[path].dtype) for path, x in result.gradients.items()})
        optimizer = self._state_layout.optimizer
        more = {"value": result.loss, "grad": grad, "value_fn": value_fn} if takes_extra_arguments(optimizer) else {}
        updates, moments = optimizer.update(grad, moments, tree, **more)
        return optax.apply_updates(objective.flat(tree), objective.flat(updates)), moments


def _key_of_step(state: State) -> jax.Array:
    return jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
