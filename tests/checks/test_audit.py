import json
import linecache
import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import spmdplan
from spmdplan.checks.audit import compile_and_read, over_plan
from spmdplan.checks.targets import _is_installed
from spmdplan.ops.modes import Sharded, current_mode
from support.tiny import AXES, PLAIN, ROOT, config, hardware_file

pytestmark = pytest.mark.every_jax

TABLES = config(model={"layers": 1}, cluster={"devices": 4}, parallel={"fsdp": 2, "tp": 2, "sequence_parallel": False})


def line_at(source):
    file, _, number = source.rpartition(":")
    return linecache.getline(file, int(number))


@pytest.mark.usefixtures("source_lines")
def test_a_sound_layout_passes_with_each_large_collective_traced_to_a_line():
    audit = spmdplan.audit(TABLES).to_dict()
    assert (audit["ok"], audit["compiler"], audit["unplanned"], audit["stand_ins"]) == (True, "cpu", [], [])
    assert audit["collective_bytes"]["planned"] == pytest.approx(audit["collective_bytes"]["compiled"], rel=0.01)
    assert any("/spmdplan/ops/" in collective["source"] for collective in audit["collectives"])
    assert all(line_at(collective["source"]) for collective in audit["collectives"] if collective["bytes"] > 256)
    assert (audit["seconds"], audit["causes"]) == (None, None)


@pytest.mark.usefixtures("source_lines")
def test_the_time_is_traced_to_the_models_lines_and_an_unknown_option_is_dropped_alone(monkeypatch):
    monkeypatch.setattr("spmdplan.checks.targets.Target.compiler", "cuda")  # so that the CPU's schedule is replayed
    options = {"xla_<b>_unknown": True, "xla_cpu_enable_fast_min_max": False}
    audit = spmdplan.audit(TABLES, {"model.layers": 2, "cluster.device": hardware_file(compiler_options=options)})
    found, page = audit.to_dict(), audit._repr_html_()
    assert (found["dropped_options"], list(found["compiler_options"])) == ([*options][:1], [*options][1:])
    assert "dropped the option xla_<b>_unknown" in str(audit) and "xla_&lt;b&gt;_unknown" in page

    assert sum(found["causes"].values()) == pytest.approx(found["seconds"]["replayed"])
    assert {"matmul", "waiting on fsdp", "waiting on tp"} <= found["causes"].keys()
    assert found["seconds"]["waiting"] == pytest.approx(
        sum(wait["seconds"] for wait in found["waits"])
    )  # it hides none
    assert "llama.py:" in str(audit)
    assert "One layer, forward" in page and "One layer, backward" in page

    for _ in range(2):
        audit.save_hlo("out/step.hlo")
    assert Path("out/step.hlo").read_text().startswith("HloModule ")
    Path("notes.txt").write_text("mine")
    for taken, message in (("notes.txt", "is not a compiled program's text"), ("out", "Is a directory")):
        with pytest.raises(spmdplan.InputError, match=message):
            audit.save_hlo(taken)
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.usefixtures("source_lines")
def test_a_planted_bad_sharding_fails_and_is_traced_to_its_line(monkeypatch):
    """JAX 0.10 names the line that wants the array whole, and 0.12 the one that left it split. Here they are one."""
    combine = spmdplan.nn.combine

    def gathering(x, weight):
        if isinstance(mode := current_mode(), Sharded):
            for spec in (P(None, None, "tp"), P()):
                x = jax.lax.with_sharding_constraint(x, NamedSharding(mode.mesh, spec))
        return combine(x, weight)

    monkeypatch.setattr(spmdplan.nn, "combine", gathering)
    audit = spmdplan.audit(TABLES)
    assert not audit.ok
    unplanned = audit.to_dict()["unplanned"]
    assert {collective["kind"] for collective in unplanned} == {"all-gather"}
    [source] = {collective["source"] for collective in unplanned if collective["source"].startswith(__file__)}
    assert "with_sharding_constraint" in line_at(source)
    assert source in str(audit).partition("pass their plan")[2]


MOSTLY_ACTIVATIONS = config(
    model={"layers": 16, "hidden": 128, "heads": 2, "ffn": 512}, data={"seq_len": 64}, train={"global_batch": 64}
)
MOSTLY_STATE = config(model={"layers": 8, "hidden": 512, "ffn": 2048, "vocab": 512})


@pytest.mark.parametrize(
    ("tables", "pins", "margin"),
    [
        pytest.param(MOSTLY_ACTIVATIONS, {"fsdp": 4}, 0.05, marks=pytest.mark.slow),
        (MOSTLY_ACTIVATIONS, {"pp": 2, "microbatches": 4}, 0.05),
        pytest.param(MOSTLY_STATE, {"dp": 2, "tp": 2, "zero": 1, "microbatches": 2}, 0.15, marks=pytest.mark.slow),
        (MOSTLY_STATE, {"fsdp": 2, "remat": "full"}, 0.15),
    ],
    ids=["fsdp", "pipeline", "zero and tp", "remat"],
)
def test_the_planned_peak_is_near_the_compiled_one(tables, pins, margin):
    """The margins are what the CPU's compiler allows. Under JAX 0.10.2, each model was compiled in five layouts.

    Where saved activations are most of the peak, the plan was off by -0.5% to +2.0%. Elsewhere it was off by -12% to
    +7%: that compiler's peak is often five times the parameters, where the weights, their gradients and two moments
    are four.
    """
    cluster = {"device": "cpu", "devices": math.prod(pins.get(axis, 1) for axis in AXES)}
    memory = spmdplan.audit(tables | {"cluster": cluster, "parallel": PLAIN | pins}).to_dict()["memory_bytes"]
    assert memory["planned"] == pytest.approx(memory["compiled"], rel=margin)


def test_permutes_are_foreseen_only_in_place_of_a_planned_gather_or_scatter():
    reduction, ring = ("reduction", "tp", "bfloat16"), ("collective-permute", "tp", "bfloat16")
    planned = Counter({reduction: 10**9})
    assert over_plan(planned, Counter({reduction: 4 * 10**8, ring: 75 * 10**7})) == set()
    assert over_plan(planned, Counter({reduction: 10**9, ring: 75 * 10**7})) == {ring}


def test_an_involuntary_rematerialization_is_caught():
    mesh = Mesh(np.array(jax.devices()[:12]).reshape(2, 2, 3), ("a", "b", "c"))
    before, after = NamedSharding(mesh, P("a", "b", "c")), NamedSharding(mesh, P(("c", "b"), None, "a"))
    x = jax.ShapeDtypeStruct((12, 12, 12), jnp.float32, sharding=before)
    assert compile_and_read(jax.jit(jnp.sin, out_shardings=after).lower(x), mesh).rematerializations


def test_a_missing_compiler_is_stood_in_for_and_a_peak_that_does_not_fit_fails(monkeypatch):
    monkeypatch.setattr("spmdplan.checks.targets._is_installed", lambda extra: False)
    audit = spmdplan.audit(config(model={"layers": 1}, cluster={"device": "tpu-v5p", "memory_gib": 1e-5}))
    assert not audit.ok
    assert 'pip install ".[tpu]"' in str(audit) and "The compiled peak is more than" in str(audit)
    assert "the cluster's own may need much less" in str(audit)


@pytest.mark.slow
@pytest.mark.parametrize(("device", "compiler"), [("tpu-v5p", "tpu"), ("h100", "cuda")])
def test_the_fused_kernels_compile_inside_a_pipeline_for_absent_hardware(device, compiler):
    if not _is_installed(compiler):
        pytest.skip(f"needs the {compiler} extra")
    settings = [
        f"cluster.device={device}",
        "cluster.devices=16",
        "parallel.cp=2",
        "model.hidden=512",
        "data.seq_len=512",
    ]
    command = [
        sys.executable,
        "-m",
        "spmdplan",
        "audit",
        "--json",
        "--config",
        ROOT / "configs/gpt-dp2-tp2-pp2-bf16.toml",
    ]
    clean = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    done = subprocess.run(
        [*command, *(f"--set={setting}" for setting in settings)], capture_output=True, text=True, env=clean
    )
    audit = json.loads(done.stdout)
    assert (audit["ok"], audit["compiler"], audit["dropped_options"]) == (True, compiler, [])
    assert audit["causes"]["attention"] > 0
