"""The jitted functions of one objective under one layout: the step, and those that make and read its state."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from spmdplan.layout.axes import BATCH
from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import sharding
from spmdplan.model.objective import Objective, SideResults
from spmdplan.model.tree import Weights
from spmdplan.ops.modes import Sharded
from spmdplan.runtime.cotangent import nominal_weight
from spmdplan.runtime.loss_scale import initial_loss_scale
from spmdplan.runtime.options import init_options, known_options
from spmdplan.runtime.state import State, StateLayout
from spmdplan.runtime.step import Metrics, Step
from spmdplan.runtime.written import WrittenForm

_STEP_KEYS = 0x73746570  # keeps the steps' keys apart from those that `init` draws


class Program:
    """With `eager` the step runs op by op, and donates nothing. `attention` names a kernel to use in any case."""

    def __init__(
        self, objective: Objective, layout: Layout, mesh: Mesh, eager: bool = False, attention: str | None = None
    ) -> None:
        self.objective, self.layout, self.mesh = objective, layout, mesh
        mode = Sharded(mesh, layout.rules, eager, attention, ordered=layout.pace is not None)
        self.state_layout = StateLayout(objective, layout, mode)
        self._body = Step(objective, layout, mode, self.state_layout)
        self.first_loss_scale = initial_loss_scale(nominal_weight(objective.batch)) if layout.loss_scaling else 1.0

        whole, by_row = sharding(mesh, ()), sharding(mesh, layout.rules.spec([BATCH]))
        self.abstract_state = self.state_layout.abstract()
        self.abstract_batch = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=by_row), objective.batch
        )
        of_state = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self.written = WrittenForm(objective, layout, mode, self.state_layout)
        of_weights = {path: x.sharding for path, x in self.written.arrays.items()}
        of_gradients = {path: of_weights[path] for path in objective.written.trained}

        init = partial(jax.jit, self._init, out_shardings=of_state)
        self.init = init(compiler_options=init_options(mesh))
        self.init_from_weights = jax.jit(self._init_from_weights, out_shardings=of_state, donate_argnums=1)
        self.loss = jax.jit(self._loss, out_shardings=whole)
        self.evaluate = jax.jit(self._evaluate, in_shardings=(of_state, by_row))
        self.weights = jax.jit(self._weights, out_shardings=of_weights)

        # The metrics' shardings are left open, so that an aux with rows stays split.
        step = partial(
            jax.jit,
            self._step,
            in_shardings=(of_state, by_row),
            out_shardings=(of_state, None),
            donate_argnums=0,
            keep_unused=layout.strategy.offloads_state,  # or a host's array may be donated to a result on the device
        )
        self.options = known_options(layout.compiler_options, mesh)
        self.dropped_options = [name for name in layout.compiler_options if name not in self.options]
        self.gradients = jax.jit(
            self._gradients, out_shardings=(whole, of_gradients, whole), compiler_options=self.options or None
        )
        self.jitted_step = step(compiler_options=self.options or None)
        self.step: Callable[[State, Any], tuple[State, Metrics]] = self._step if eager else self.jitted_step
        # These two are for use inside a caller's own jit, where JAX takes no compiler options.
        self.nested_init, self.nested_step = init(), step()

    def lowered(self) -> Any:
        return self.jitted_step.lower(self.abstract_state, self.abstract_batch)

    def compile(self) -> None:
        """Compiles the step now, so that the first step's time does not include compiling."""
        self.step = self.lowered().compile()

    def _step(self, state: State, batch: Any) -> tuple[State, Metrics]:
        """Profiles and the compile cache name the program after this method."""
        return self._body.run(state, batch)

    def _init(self, key: jax.Array) -> State:
        weights, carried = self.objective.initial(key)
        return self._first_state(key, self.state_layout.in_step_order(weights), carried)

    def _init_from_weights(self, key: jax.Array, stored: Weights, carried: Weights) -> State:
        return self._first_state(key, self.state_layout.unpad_params(stored), carried)

    def _first_state(self, key: jax.Array, masters: Weights, carried: Weights) -> State:
        params, moments = self.state_layout.pad(masters, self.state_layout.optimizer.init(self.objective.tree(masters)))
        return State(
            params=params,
            optimizer=moments,
            carried=carried,
            step=jnp.int32(0),
            key=jax.random.key_data(jax.random.fold_in(key, _STEP_KEYS)),
            loss_scale=jnp.float32(self.first_loss_scale),
            steady_steps=jnp.int32(0),
        )

    def _weights(self, state: State) -> Weights:
        """The user's arrays."""
        each = (self.written.given(bundle, state.params) for bundle in self.objective.bundles)
        return {path: x for arrays in each for path, x in arrays.items()}

    def _evaluate(self, state: State, batch: Any) -> Metrics:
        return self._body.evaluate(state, batch)

    def _loss(self, stored: Weights, batch: Any) -> jax.Array:
        """The step's own loss, without side losses. Nothing reads the gradients, so the compiler drops their work."""
        result = self._body.both_ways(stored, {}, batch, jax.random.key(0), jnp.float32(1))
        return result.loss if result.exit_loss is None else result.exit_loss

    def _gradients(
        self, weights: Weights, carried: Weights, batch: Any, key: jax.Array
    ) -> tuple[jax.Array, Weights, SideResults]:
        """For `verify`: the step's own loss, gradients, aux and new state, taken and given as the user's arrays."""
        stored = self.state_layout.pad_params(self.state_layout.in_step_order(self.objective.held(weights)))
        loss, gradients, side_results, _ = self._body.both_ways(stored, carried, batch, key, jnp.float32(1))
        return loss, self.objective.given(self.state_layout.in_model_order(gradients)), side_results
