import os

import jax
import pytest
from hypothesis import settings

os.environ["JAX_PLATFORMS"] = "cpu"  # for the commands that tests start, too
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 32)
jax.config.update("jax_compilation_cache_dir", "")  # which `train` respects, and which means none
# The programs are tiny, so the time goes on compiling them. This spares LLVM; XLA's own passes all run.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
