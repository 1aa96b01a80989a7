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
from spmdplan.model.keys import row_keys
from spmdplan.model.loss import Weighted
from spmdplan.model.objective import Objective, SideResults, Weights
from spmdplan.model.stages import loop
from spmdplan.ops.modes import Sharded
from spmdplan.passes.partial_sums import with_joined_sums
from spmdplan.runtime.cotangent import Cotangent, initial_loss_scale, next_loss_scale, nominal_weight
from spmdplan.runtime.gradients import GradientSums
from spmdplan.runtime.joining import joined
from spmdplan.runtime.options import init_options, known_options
from spmdplan.runtime.pipeline import Pipeline
from spmdplan.runtime.replicas import Replicas
from spmdplan.runtime.state import State, StateLayout
from spmdplan.runtime.weights import fetched, moved_for_step

Metrics = dict[str, Any]

_STEP_KEYS = 0x73746570  # parts the steps' keys from those that `init` draws


class Pass(NamedTuple):
    """One batch, forward and backward."""

    loss: jax.Array
    gradients: Weights
    extras: SideResults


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
        scale, steady_steps = state.loss_scale, state.steady_steps
        params, moments = self.state_layout.unpad(state)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)

        def run(trained: Weights) -> Pass:
            return self._gradients(params | trained, state.carried, batch, key, scale)

        loss, gradients, (aux, changed) = run({})
        norm = jnp.sqrt(sum(jnp.square(x).sum() for x in gradients.values()))
        metrics: Metrics = {"loss": loss, "grad_norm": norm}
        trained, new_moments = self._update(params, moments, loss, gradients, run)
        updated = params | trained, new_moments, state.carried | changed

        if self.layout.loss_scaling:
            finite, before = jnp.isfinite(norm), (params, moments, state.carried)
            updated = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, before)
            metrics |= {"loss_scale": scale, "skipped": ~finite}
            scale, steady_steps = next_loss_scale(scale, steady_steps, finite)
        metrics = {name: self._mode.pin(x, ()) for name, x in metrics.items()}
        metrics |= {"aux": aux} if jax.tree.leaves(aux) else {}
        return State(
            *self.state_layout.pad(*updated[:2]), updated[2], state.step + 1, state.key, scale, steady_steps
        ), metrics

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

        tree, grad = (
            objective.tree(params),
            objective.tree({p: x.astype(params[p].dtype) for p, x in gradients.items()}),
        )
        takes_more = isinstance(objective.optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps)
        more = {"value": loss, "grad": grad, "value_fn": value_fn} if takes_more else {}
        updates, moments = objective.optimizer.update(grad, moments, tree, **more)
        return optax.apply_updates(objective.flat(tree), objective.flat(updates)), moments

    def _checked_gradients(
        self, weights: Weights, carried: Weights, batch: Any, key: jax.Array
    ) -> tuple[jax.Array, Weights, SideResults]:
        """The step's own loss, gradients, aux and updated state, taken and given in the model's shapes."""
        loss, gradients, extras = self._gradients(
            self.state_layout.arrange(weights), carried, batch, key, jnp.float32(1)
        )
        return loss, self.state_layout.in_model_order(gradients), extras

    def _gradients(self, masters: Weights, carried: Weights, batch: Any, key: jax.Array, scale: jax.Array) -> Pass:
        objective, layout, replicas = self._objective, self.layout, self._replicas
        size_matters = layout.loss_scaling or not layout.has_linear_backward
        seed = Cotangent(scale if size_matters else None, self._nominal, layout.strategy.microbatches * replicas.count)
        held = moved_for_step(masters, layout.routes, self._mode)
        sums, extras = GradientSums(replicas).zeros(), SideResults(None, {})
        leaves, structure = jax.tree.flatten(batch)
        batches = jax.tree.unflatten(structure, map(replicas.cut, leaves, layout.batch_dimensions))

        if objective.stages is None:
            count = layout.strategy.microbatches
            keys = key[None] if count == 1 else row_keys(key, count)
            keys = jnp.broadcast_to(keys[:, None], (count, replicas.count)) if replicas.axes else keys
            loss, sums, extras = self._accumulate(objective.whole, held, carried, (batches, keys), sums, seed)
            if jax.tree.leaves(extras.aux):
                whole = jax.eval_shape(lambda *given: objective.whole(*given)[1].aux, masters, carried, batch, key)
                extras = extras._replace(aux=joined(extras.aux, whole, bool(replicas.axes), layout.is_exact))
        else:
            batches = batches, replicas.cut(row_keys(key, objective.rows), (BATCH,))
            if self._mode.eager and layout.strategy.pp == 1:  # plain autodiff, so that a debugger sees values
                loss, sums, _ = self._accumulate(objective.staged, held, carried, batches, sums, seed)
            else:
                loss, sums = Pipeline(objective, replicas, held, batches, seed).run(sums)
        mean, gradients = seed.finish(loss, GradientSums(replicas).finish(sums))
        return Pass(mean, {path: gradients[path] for path in objective.trained}, extras)

    def _accumulate(
        self, loss: Callable[..., Any], held: Weights, carried: Weights, batches: Any, sums: Weights, seed: Cotangent
    ) -> tuple[Weighted, Weights, SideResults]:
        """Differentiates the whole loss, one microbatch after another. Each takes the state that the last left."""

        def both_ways(weights: Weights, changed: Weights, batch: Any, key: jax.Array) -> Any:
            return seed.differentiate(lambda weights: loss(weights, carried | changed, batch, key), weights)

        run = both_ways if self._mode.eager else with_joined_sums(both_ways, self.layout)
        each = self._replicas.map(lambda shared, *own: run(*shared, *own))

        def microbatch(carry: tuple[Weighted, Weights, Weights], part: Any) -> tuple[Any, Any]:
            total, sums, changed = carry
            weights = fetched(held, self.layout.routes, self._mode)
            value, (gradients,), (aux, changed) = each((weights, changed), *part)
            return (
                jax.tree.map(jnp.add, total, value),
                GradientSums(self._replicas).add(sums, gradients),
                changed,
            ), aux

        start = self._replicas.zero_loss(), sums, {path: carried[path] for path in self._objective.updated}
        (total, sums, changed), aux = loop(microbatch, start, batches, eager=self._mode.eager)
        return total, sums, SideResults(aux, changed)
