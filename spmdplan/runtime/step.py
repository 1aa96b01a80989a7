"""The training step: one jitted program that takes the state, donated, and a batch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from spmdplan.layout.axes import BATCH
from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import sharding
from spmdplan.model.objective import Objective, SideResults
from spmdplan.model.parts import all_aux, with_side_losses
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded
from spmdplan.runtime.cotangent import Cotangent, nominal_weight
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.joining import joined
from spmdplan.runtime.loss_scale import initial_loss_scale, next_loss_scale
from spmdplan.runtime.options import init_options, known_options
from spmdplan.runtime.pipeline import Pipeline, Totals
from spmdplan.runtime.replicas import Replicas
from spmdplan.runtime.state import State, StateLayout
from spmdplan.runtime.weights import moved_for_step

Metrics = dict[str, Any]

_STEP_KEYS = 0x73746570  # parts the steps' keys from those that `init` draws


class Pass(NamedTuple):
    """One batch, forward and backward."""

    loss: jax.Array
    gradients: Weights
    side_results: SideResults


class Program:
    """An objective's functions under one layout. With `eager` the step runs op by op, and donates nothing."""

    def __init__(
        self, objective: Objective, layout: Layout, mesh: Mesh, eager: bool = False, attention: str | None = None
    ) -> None:
        self._objective, self.layout = objective, layout
        self.mesh = mesh
        self._mode = Sharded(mesh, layout.rules, eager, attention, ordered=layout.pace is not None)
        self._replicas = Replicas(layout, self._mode)
        self.state_layout = StateLayout(objective, layout, self._mode)
        self._nominal = nominal_weight(objective.batch)
        self.first_loss_scale = initial_loss_scale(self._nominal) if layout.loss_scaling else 1.0

        rows = sharding(mesh, layout.rules.spec([BATCH]))
        self.abstract_state = self.state_layout.abstract()
        self.abstract_batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows), objective.batch
        )
        stored = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        whole, unpadded = sharding(mesh, ()), {path: x.sharding for path, x in self.state_layout.unpadded().items()}

        init = partial(jax.jit, self._init, out_shardings=stored)
        self.init = init(compiler_options=init_options(mesh))
        self.init_with = jax.jit(self._init_with, out_shardings=stored, donate_argnums=1)
        self.loss = jax.jit(self._loss, out_shardings=whole)
        self.weights = jax.jit(self._weights, out_shardings=unpadded)
        self.gradients = jax.jit(
            self._checked_gradients, out_shardings=(whole, {path: unpadded[path] for path in objective.trained}, whole)
        )
        # The metrics' shardings are left open, so that an aux with rows stays split.
        step = partial(jax.jit, self._step, in_shardings=(stored, rows), out_shardings=(stored, None), donate_argnums=0)
        self.options = known_options(layout.compiler_options, mesh)
        self.dropped_options = [name for name in layout.compiler_options if name not in self.options]
        self.jitted_step = step(compiler_options=self.options or None)
        self.nested_init, self.nested_step = init(), step()  # JAX takes options only at the outermost jit
        self.step: Callable[[State, Any], tuple[State, Metrics]] = self._step if eager else self.jitted_step

    def lowered(self) -> Any:
        return self.jitted_step.lower(self.abstract_state, self.abstract_batch)

    def compile(self) -> None:
        """Compiles the step now, so that the first one's time is its own."""
        self.step = self.lowered().compile()

    def _init(self, key: jax.Array) -> State:
        weights, carried = self._objective.initial(key)
        return self._start(key, self.state_layout.arrange(weights), carried)

    def _init_with(self, key: jax.Array, stored: Weights) -> State:
        assert not self._objective.carried
        return self._start(key, self.state_layout.unpad_params(stored), {})

    def _loss(self, stored: Weights, batch: Any) -> jax.Array:
        """The step's own loss. Nothing reads the gradients, so their work is dropped."""
        return self._gradients(
            self.state_layout.unpad_params(stored), {}, batch, jax.random.key(0), jnp.float32(1)
        ).loss

    def _start(self, key: jax.Array, params: Weights, carried: Weights) -> State:
        optimizer = self._objective.optimizer.init(self._objective.tree(params))
        step_key = jax.random.key_data(jax.random.fold_in(key, _STEP_KEYS))
        zero, scale = jnp.int32(0), jnp.float32(self.first_loss_scale)
        return State(*self.state_layout.pad(params, optimizer), carried, zero, step_key, scale, zero)

    def _weights(self, state: State) -> Weights:
        return self.state_layout.in_model_order(self.state_layout.unpad_params(state.params))

    def _step(self, state: State, batch: Any) -> tuple[State, Metrics]:
        params, moments = self.state_layout.unpad(state)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)

        def run(trained: Weights) -> Pass:
            return self._gradients(params | trained, state.carried, batch, key, state.loss_scale)

        loss, gradients, (aux, updated) = run({})
        norm = jnp.sqrt(sum(jnp.square(x).sum() for x in gradients.values()))
        metrics: Metrics = {"loss": loss, "grad_norm": norm}

        trained, new_moments = self._update(params, moments, loss, gradients, run)
        block_state = self.state_layout.arrange({path: updated[path] for path in self._objective.block_state})
        carried = state.carried | {path: updated[path] for path in self._objective.updated}
        after = params | trained | block_state, new_moments, carried

        scale, steady_steps = state.loss_scale, state.steady_steps
        if self.layout.loss_scaling:  # A step that overflows changes nothing but the scale.
            finite = jnp.isfinite(norm)
            after = jax.tree.map(lambda new, old: jnp.where(finite, new, old), after, (params, moments, state.carried))
            metrics |= {"loss_scale": scale, "skipped": ~finite}
            scale, steady_steps = next_loss_scale(scale, steady_steps, finite)

        metrics = {name: self._mode.pin(x, ()) for name, x in metrics.items()}
        if jax.tree.leaves(aux):
            metrics["aux"] = aux
        params, moments, carried = after
        params, moments = self.state_layout.pad(params, moments)
        return State(params, moments, carried, state.step + 1, state.key, scale, steady_steps), metrics

    def _gradients(self, masters: Weights, carried: Weights, batch: Any, key: jax.Array, scale: jax.Array) -> Pass:
        """One batch forward and backward: move the weights, cut the batch, run the ticks, and add up the parts."""
        objective, layout, replicas = self._objective, self.layout, self._replicas
        size_matters = layout.loss_scaling or not layout.has_linear_backward
        parts = layout.strategy.microbatches * replicas.count
        cotangent = Cotangent(scale if size_matters else None, self._nominal, parts)

        held = moved_for_step(masters, layout.routes, self._mode)
        batches = replicas.cut_batch(batch), replicas.cut_keys(objective.keys(key))
        # Op by op, plain autodiff runs the layers where it can, so that a debugger sees their values.
        is_plain = self._mode.eager and objective.stacks and layout.strategy.pp == 1 and not layout.blocks_give_aux
        model = objective.as_one_part() if is_plain else objective
        totals = Pipeline(model, replicas, held, batches, cotangent).run(carried)

        loss = with_side_losses(jax.tree.map(jnp.sum, totals.loss), totals.block_aux)
        mean, gradients = cotangent.finish(loss, GradientSums(replicas).finish(totals.sums))
        return Pass(mean, {path: gradients[path] for path in objective.trained}, self._side_results(masters, totals))

    def _side_results(self, masters: Weights, totals: Totals) -> SideResults:
        """The whole batch's aux, and the new state in the model's own shapes."""
        objective, exit_aux, updated = self._objective, totals.exit_aux, totals.updated
        if self.layout.exit_gives_aux:
            exit_aux = joined(exit_aux, objective.exit_aux_shapes(), bool(self._replicas.axes), self.layout.is_exact)
        if objective.block_state:
            stacks = self.state_layout.in_model_order({path: masters[path] for path in objective.stacked})
            updated = updated | objective.new_block_state(stacks, totals.block_aux)
        return SideResults(all_aux(exit_aux, totals.block_aux), updated)

    def _update(
        self, params: Weights, moments: Any, loss: jax.Array, gradients: Weights, run: Callable[[Weights], Pass]
    ) -> tuple[Weights, Any]:
        """Optimizers that watch the loss or search along a line are given it, as Optax names those arguments."""
        objective = self._objective

        @jax.custom_jvp
        def value_fn(tree: Any) -> jax.Array:
            return run(objective.flat(tree)).loss

        @value_fn.defjvp
        def _(primals: tuple[Any], tangents: tuple[Any]) -> tuple[jax.Array, jax.Array]:
            result, along = run(objective.flat(*primals)), objective.flat(*tangents)
            return result.loss, sum(((x * along[path]).sum() for path, x in result.gradients.items()), jnp.float32(0))

        tree = objective.tree(params)
        grad = objective.tree({path: x.astype(params[path].dtype) for path, x in gradients.items()})
        takes_more = isinstance(objective.optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps)
        more = {"value": loss, "grad": grad, "value_fn": value_fn} if takes_more else {}
        updates, moments = objective.optimizer.update(grad, moments, tree, **more)
        return optax.apply_updates(objective.flat(tree), objective.flat(updates)), moments

    def _checked_gradients(
        self, weights: Weights, carried: Weights, batch: Any, key: jax.Array
    ) -> tuple[jax.Array, Weights, SideResults]:
        """The step's own loss, gradients, aux and updated state, taken and given in the model's shapes."""
        loss, gradients, side_results = self._gradients(
            self.state_layout.arrange(weights), carried, batch, key, jnp.float32(1)
        )
        return loss, self.state_layout.in_model_order(gradients), side_results
