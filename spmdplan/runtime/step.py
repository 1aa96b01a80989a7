"""The training step: one jitted program that takes the state, donated, and a batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import sharding
from spmdplan.layout.rules import BATCH
from spmdplan.nn.axes import Sharded
from spmdplan.nn.loss import Weighted
from spmdplan.nn.objective import Objective, Weights
from spmdplan.nn.staged import loop, row_keys
from spmdplan.runtime.pipeline import Pipeline
from spmdplan.runtime.portable import Portable, Source
from spmdplan.runtime.replicas import Replicas
from spmdplan.runtime.seed import Seed, initial_loss_scale, next_loss_scale, nominal_weight
from spmdplan.runtime.state import State, Storage
from spmdplan.runtime.weights import gathered, held_weights

Metrics = dict[str, jax.Array]

_STEP_KEYS = 0x73746570  # parts the steps' keys from those that `init` draws
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {"gpu": {"xla_gpu_enable_latency_hiding_scheduler": True}}


class Program:
    """An objective's functions under one layout. With `eager` the step runs op by op, and donates nothing."""

    def __init__(
        self, objective: Objective, layout: Layout, mesh: Mesh, eager: bool = False, attention: str | None = None
    ) -> None:
        self._objective, self._layout = objective, layout
        self.mesh = mesh
        self._mode = Sharded(mesh, layout.rules, eager, attention)
        self._replicas = Replicas(layout, self._mode)
        self._storage = Storage(objective, layout, self._mode)
        self._nominal = nominal_weight(objective.batch)
        self._first_scale = initial_loss_scale(self._nominal) if layout.loss_scaling else 1.0

        rows = sharding(mesh, layout.rules.spec([BATCH]))
        self.abstract_state = self._storage.abstract()
        self.abstract_batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows), objective.batch
        )
        stored = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        whole, unpadded = sharding(mesh, ()), {path: x.sharding for path, x in self._storage.unpadded().items()}
        self.portable = Portable(self._storage)

        self.init = jax.jit(self._init, out_shardings=stored)
        self.init_with = jax.jit(self._init_with, out_shardings=stored, donate_argnums=1)
        self.loss = jax.jit(self._loss, out_shardings=whole)
        self.weights = jax.jit(self._weights, out_shardings=unpadded)
        self.gradients = jax.jit(self._checked_gradients, out_shardings=(whole, unpadded))
        self.jitted_step = jax.jit(
            self._step,
            in_shardings=(stored, rows),
            out_shardings=(stored, whole),
            donate_argnums=0,
            compiler_options=_COMPILER_OPTIONS.get(mesh.devices.flat[0].platform),
        )
        self.step: Callable[[State, Any], tuple[State, Metrics]] = self._step if eager else self.jitted_step

    def lowered(self) -> Any:
        return self.jitted_step.lower(self.abstract_state, self.abstract_batch)

    def compile(self) -> None:
        """Compiles the step now, so that the first one's time is its own."""
        self.step = self.lowered().compile()

    def _init(self, key: jax.Array) -> State:
        return self._start(key, self._storage.arrange(self._objective.initial(key)))

    def _init_with(self, key: jax.Array, stored: Weights) -> State:
        return self._start(key, self._storage.unpad_params(stored))

    def _loss(self, stored: Weights, batch: Any) -> jax.Array:
        """The step's own loss. Nothing reads the gradients, so their work is dropped."""
        return self._gradients(self._storage.unpad_params(stored), batch, jax.random.key(0), jnp.float32(1))[0]

    def restore(self, source: Source) -> State:
        """A state that was saved in another precision takes this one's loss scale."""
        state = self.portable.state(source)
        if self._layout.loss_scaling == (state.loss_scale.item() != 1):
            return state
        scale = np.float32(self._first_scale)
        return state._replace(loss_scale=jax.device_put(scale, state.loss_scale.sharding))

    def _start(self, key: jax.Array, params: Weights) -> State:
        optimizer = self._objective.optimizer.init(self._objective.tree(params))
        step_key = jax.random.key_data(jax.random.fold_in(key, _STEP_KEYS))
        return State(
            *self._storage.pad(params, optimizer), jnp.int32(0), step_key, jnp.float32(self._first_scale), jnp.int32(0)
        )

    def _weights(self, state: State) -> Weights:
        return self._storage.in_model_order(self._storage.unpad_params(state.params))

    def _step(self, state: State, batch: Any) -> tuple[State, Metrics]:
        objective = self._objective
        params, moments = self._storage.unpad(state)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
        loss, gradients = self._gradients(params, batch, key, state.loss_scale)
        norm = jnp.sqrt(sum(jnp.square(x).sum() for x in gradients.values()))
        metrics = {"loss": loss, "grad_norm": norm}

        gradients = {path: x.astype(params[path].dtype) for path, x in gradients.items()}
        updates, new_moments = objective.optimizer.update(objective.tree(gradients), moments, objective.tree(params))
        updated = optax.apply_updates(params, objective.flat(updates)), new_moments

        scale, steady_steps = state.loss_scale, state.steady_steps
        if self._layout.loss_scaling:
            finite = jnp.isfinite(norm)
            updated = jax.tree.map(lambda new, old: jnp.where(finite, new, old), updated, (params, moments))
            metrics |= {"loss_scale": scale, "skipped": ~finite}
            scale, steady_steps = next_loss_scale(scale, steady_steps, finite)
        return State(*self._storage.pad(*updated), state.step + 1, state.key, scale, steady_steps), metrics

    def _checked_gradients(self, weights: Weights, batch: Any, key: jax.Array) -> tuple[jax.Array, Weights]:
        """The step's own loss and gradients, taken and given in the model's shapes."""
        loss, gradients = self._gradients(self._storage.arrange(weights), batch, key, jnp.float32(1))
        return loss, self._storage.in_model_order(gradients)

    def _gradients(self, masters: Weights, batch: Any, key: jax.Array, scale: jax.Array) -> tuple[jax.Array, Weights]:
        objective, layout, replicas = self._objective, self._layout, self._replicas
        seed = Seed(scale, self._nominal, layout.strategy.microbatches * replicas.count)
        held = held_weights(masters, layout, self._mode)
        sums = replicas.zero_sums(self._storage.shapes)
        leaves, structure = jax.tree.flatten(batch)
        batches = jax.tree.unflatten(structure, map(replicas.cut, leaves, layout.batch_dimensions))

        if objective.stages is None:
            count = layout.strategy.microbatches
            keys = key[None] if count == 1 else row_keys(key, count)
            keys = jnp.broadcast_to(keys[:, None], (count, replicas.count)) if replicas.axes else keys
            loss, sums = self._accumulate(objective.whole, held, (batches, keys), sums, seed)
        else:
            batches = batches, replicas.cut(row_keys(key, objective.rows), (BATCH,))
            if self._mode.eager and layout.strategy.pp == 1:  # plain autodiff, so that a debugger sees values
                loss, sums = self._accumulate(objective.staged, held, batches, sums, seed)
            else:
                loss, sums = Pipeline(objective, replicas, held, batches, seed).run(sums)
        mean, gradients = seed.finish(loss, replicas.total(sums))
        return mean, {path: gradients[path] for path in masters}

    def _accumulate(
        self, loss: Callable[..., Any], held: Weights, batches: Any, sums: Weights, seed: Seed
    ) -> tuple[Weighted, Weights]:
        """Differentiates the whole loss, one microbatch after another."""

        def both_ways(weights: Weights, batch: Any, key: jax.Array) -> Any:
            return seed.differentiate(lambda weights: loss(weights, batch, key), weights)

        def microbatch(carry: tuple[Weighted, Weights], part: Any) -> tuple[tuple[Weighted, Weights], None]:
            weights = gathered(held, self._layout.parameters, self._mode)
            value, (gradients,) = self._replicas.map(both_ways)(weights, *part)
            return (jax.tree.map(jnp.add, carry[0], value), self._replicas.add(carry[1], gradients)), None

        return loop(microbatch, (self._replicas.zero_loss(), sums), batches, eager=self._mode.eager)[0]
