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
QUICK = {
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0",
    "XLA_FLAGS": " ".join(QUICK_FLAGS),
}
os.environ |= {"JAX_PLATFORMS": "cpu", **QUICK}
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 32)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gc.set_threshold(100_000)  # tracing makes many objects that live long

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


def pytest_configure(config):
    """Each worker keeps to its own cores, where XLA's and PyTorch's threads spin less. Launchers need them all."""
    worker = getattr(config, "workerinput", None)
    if worker and hasattr(os, "sched_setaffinity") and config.option.markexpr != "isolated":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[int(worker["workerid"].removeprefix("gw")) :: worker["workercount"]] or cores)


def pytest_collection_modifyitems(items):
    """The longest tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: "usual_compiler" not in item.fixturenames)


@pytest.fixture(scope="session", autouse=True)
def _share_compiled_programs(tmp_path_factory):
    """One cache for all the workers of this run, and none for the next. `train` respects it."""
    own = tmp_path_factory.getbasetemp()
    compilation_cache.set_cache_dir(str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"))
    compilation_cache.reset_cache()


@pytest.fixture(scope="module", autouse=True)
def _forget_traces():
    """A worker would otherwise grow to many GiB, and slow down."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def any_device_is_a_cpu(monkeypatch):
    """A job runs the step that was planned for an accelerator."""
    monkeypatch.setattr("spmdplan.job.attached_devices", lambda table: jax.devices()[: table.devices])


@pytest.fixture
def source_lines():
    """Compiled programs name the lines that they came from, as a user's do."""
    yield from _configured(jax_traceback_in_locations_limit=10, jax_compilation_cache_include_metadata_in_key=True)


@pytest.fixture
def usual_compiler(monkeypatch, source_lines):
    """Programs are optimized as a user's are. A model of real size runs three times as fast so."""
    for name in QUICK:
        monkeypatch.delenv(name)
    yield from _configured(jax_disable_most_optimizations=False)


def _configured(**options):
    before = {name: jax.config.values[name] for name in options}
    for name, value in options.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
