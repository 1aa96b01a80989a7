import gc
import os

import jax
import pytest
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

# The programs are tiny, so the time goes on compiling them. These spare LLVM, and leave the partitioner as it is.
QUICK_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]  # the other core has a worker of its own
if jax.__version_info__ < (0, 11):  # later ones lack the older and quicker code generator, and abort at its flag
    QUICK_FLAGS.append("--xla_cpu_use_fusion_emitters=false")

# For the commands that tests start, too.
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": " ".join(QUICK_FLAGS)}
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 32)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gc.set_threshold(100_000)  # tracing makes many objects that live long

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session", autouse=True)
def _share_compiled_programs(tmp_path_factory):
    """One cache for all the workers of this run, and none for the next. `train` respects it."""
    own = tmp_path_factory.getbasetemp()
    compilation_cache.set_cache_dir(str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"))
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
