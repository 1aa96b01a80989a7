"""Keeps `vmap` from reaching a kernel whose own batching rule cannot be used."""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap
from jax.extend.core import jaxpr_as_fun

from spmdplan.ops.fused import with_gradient
from spmdplan.ops.remat import ATTENTION


def unbatched(kernel: Callable[..., Any], differentiated: Any, fixed: Any) -> Any:
    """`kernel(differentiated, fixed)`, with both passes run once for each entry of any `vmap` around it.

    On one device, the runtime's maps over replicas and stages have a single entry. Remat keeps what the kernel makes.
    """

    def with_pullback(differentiated: Any, fixed: Any) -> tuple[Any, Any]:
        return jax.vjp(lambda own: kernel(own, fixed), differentiated)

    def forward(*arguments: Any) -> tuple[Any, Any]:
        program, shapes = jax.make_jaxpr(with_pullback, return_shape=True)(*arguments)
        leaves = jax.tree.leaves(arguments)
        made = sequential_vmap(jaxpr_as_fun(program))(*leaves)
        known = dict(zip(map(id, program.jaxpr.invars), leaves))
        for atom, x in zip(program.jaxpr.outvars, made):
            if id(atom) not in known:
                known[id(atom)] = checkpoint_name(x, ATTENTION)
        return jax.tree.unflatten(jax.tree.structure(shapes), [known[id(atom)] for atom in program.jaxpr.outvars])

    def backward(pullback: Any, cotangent: Any) -> tuple[Any, None]:
        return sequential_vmap(lambda pullback, cotangent: pullback(cotangent)[0])(pullback, cotangent), None

    return with_gradient(forward, backward, differentiated, fixed)
