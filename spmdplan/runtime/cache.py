"""The compilation cache, which lets a second start of a run skip XLA."""

import os

import jax
from jax.experimental.compilation_cache import compilation_cache

from spmdplan.data.cache import cache_folder


def use_compilation_cache() -> None:
    """Turns the cache on, unless the user has chosen a folder for it, or the home folder cannot be written to."""
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only the first process would find its program there, and beside a freshly compiled one it deadlocks.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        return
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = cache_folder() / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        compilation_cache.set_cache_dir(str(folder))
        compilation_cache.reset_cache()  # JAX may already have decided that it has none
