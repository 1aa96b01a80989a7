"""Redirects `jax.nn.dot_product_attention(..., implementation="cudnn")`, which JAX cannot trace without a GPU.

That function checks its arguments and then calls cuDNN through a global of its module. Replacing the global reaches
every caller, whatever name it holds the function by, and leaves the other implementations alone.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

_GLOBALS = jax.nn.dot_product_attention.__globals__
_CUDNN = "cudnn_dot_product_attention"

# It belongs to one thread and is part of jit's cache key, so no other code meets a redirected call or its trace.
_target: Any = jax.make_user_context(None)
_lock = threading.Lock()
_replaced: list[Callable[..., Any]] = []  # JAX's own function, once for each open context


@contextmanager
def cudnn_redirected(target: Callable[..., Any] | None) -> Iterator[None]:
    """Sends each call to `target`, with four-dimensional arrays and the public keywords. None sends it to cuDNN."""
    if _CUDNN not in _GLOBALS:  # in a JAX that calls cuDNN otherwise, every other model must still run
        yield
        return
    with _lock:
        _replaced.append(_replaced[0] if _replaced else _GLOBALS[_CUDNN])
        _GLOBALS[_CUDNN] = _redirect(_replaced[0])
    try:
        with _target(target):
            yield
    finally:
        with _lock:
            original = _replaced.pop()
            if not _replaced:
                _GLOBALS[_CUDNN] = original


def _redirect(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arrays: Any, **options: Any) -> Any:
        return (original if _target.value is None else _as_public_call)(*arrays, **options)

    return call


def _as_public_call(
    *arrays: Any, scale: Any, mask_type: Any, sliding_window_length: int | None, return_residual: bool
) -> Any:
    results = _target.value(
        *arrays,
        scale=scale,
        is_causal="CAUSAL" in mask_type.name,
        local_window_size=None if sliding_window_length is None else (sliding_window_length - 1, 0),
        return_residual=return_residual,
    )
    return (results[0], jnp.swapaxes(results[1], 1, 2)) if return_residual else results
