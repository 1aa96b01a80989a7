"""A checkpoint opens again wherever it was saved, and never with other values than were saved."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import spmdplan
from spmdplan.storage import checksums
from spmdplan.storage.checkpoint import Reader, Writer
from support.runs import contents, flip_a_bit, leaves
from support.tiny import pinned

pytestmark = pytest.mark.every_jax

STACK = np.arange(3 * 40 * 40, dtype="f4").reshape(3, 40, 40) / 1024
STAGES = spmdplan.Stages(
    lambda p: p["stack"], lambda p, x, keys: x, lambda w, h, x, keys: h @ w, lambda p, h, x: (h * p["a/b [1]\\"]).mean()
)


def job_on(**pins):
    def init(key):
        return {"stack": jnp.asarray(STACK), "a/b [1]\\": jnp.arange(40, dtype=jnp.bfloat16)}

    return spmdplan.parallelize(init, STAGES.loss, optax.sgd(1), np.ones((12, 40)), stages=STAGES, **pinned(**pins))


@pytest.fixture(scope="module")
def job():
    return job_on(fsdp=3)


@pytest.fixture(scope="module")
def state(job):
    return job.init(jax.random.key(0))


def assert_restores(job, path):
    params = job.params(job.restore(path))
    np.testing.assert_array_equal(params["stack"], STACK)
    np.testing.assert_array_equal(params["a/b [1]\\"], np.arange(40))


@pytest.mark.parametrize(
    "name", ["run [1]", "a\\b", "a*", "a**b", "gs:", "x.__lock", "é %20?#\n", os.fsdecode(b"\xff")]
)
def test_any_name_serves_for_a_checkpoint_or_a_folder_above_it(name, job, state):
    for path in (Path("own", name), Path("above", name, "saved")):
        job.save(path, state)
        assert_restores(job, path)
        assert os.listdir(path.parent) == [path.name] and (path / "manifest.ocdbt").is_file()
    assert os.listdir("above") == [name]


def test_a_path_through_a_link_and_back_up_means_what_it_does_to_the_system(job, state):
    Path("far/away").mkdir(parents=True)
    Path("link").symlink_to("far/away")
    job.save("link/../saved", state)
    assert_restores(job, "link/../saved")
    assert_restores(job, "far/saved")


def test_a_save_that_cannot_be_opened_again_fails_and_leaves_the_one_before(job, state, monkeypatch):
    job.save("saved", state)
    before, reopen = contents("."), Writer._reopen

    def after_losing_the_arrays(self):
        [draft] = Path().glob("saved.*/*tmp")
        for lost in [*draft.glob("**/d")]:
            shutil.rmtree(lost)
        reopen(self)

    monkeypatch.setattr(Writer, "_reopen", after_losing_the_arrays)
    with pytest.raises(spmdplan.SpmdplanError, match=r"cannot save .* could not be opened again"):
        job.save("saved", state)
    assert contents(".") == before


@pytest.mark.parametrize(("path", "astray"), [("run [1]", None), ("a\\b", "a/b.spmdplan-new.orbax-checkpoint-tmp")])
def test_a_checkpoint_that_was_left_without_its_manifest_opens_and_is_not_changed(path, astray, job, state):
    job.save(path, state)
    Path(path, "manifest.ocdbt").unlink()
    shutil.rmtree(Path(path, "d"))
    if astray:
        os.renames(Path(path, "ocdbt.process_0"), Path(astray, "ocdbt.process_0"))
    before = contents(".")
    assert_restores(job, path)
    assert contents(".") == before


@pytest.mark.parametrize("pins", [{"dp": 2}, {"dp": 2, "fsdp": 2, "pp": 3}], ids=["dp", "dp x fsdp x pp"])
def test_replicas_that_have_drifted_apart_are_saved_as_the_first(pins):
    job = job_on(**pins)
    state = job.init(jax.random.key(0))
    stack = state.params["stack"]
    pieces = [shard.data + shard.replica_id for shard in stack.addressable_shards]
    drifted = jax.make_array_from_single_device_arrays(stack.shape, stack.sharding, pieces)
    job.save("saved", state._replace(params=state.params | {"stack": drifted}))
    assert_restores(job, "saved")


def test_a_name_that_is_too_long_to_save_under_is_reported(job, state):
    with pytest.raises(spmdplan.SpmdplanError, match="File name too long"):
        job.save("x" * 245, state)
    assert os.listdir() == []


def test_a_changed_bit_anywhere_is_refused_or_changes_nothing(job, state):
    job.save("saved", state)
    rng, refused = np.random.default_rng(0), []
    for path, whole in sorted(contents("saved").items()):
        for at in rng.integers(0, len(whole), 3):
            flip_a_bit(path, at)
            try:
                assert all(map(np.array_equal, leaves(job.restore("saved")), leaves(state)))
            except spmdplan.InputError as error:
                refused.append(str(error))
            path.write_bytes(whole)
    assert any("params.stack does not match its checksum" in message for message in refused)


def test_a_missing_file_is_named_by_its_place_in_the_checkpoint(job, state):
    job.save("saved [1]", state)
    shutil.rmtree("saved [1]/d")
    with pytest.raises(spmdplan.InputError, match=r"cannot be read \(d/\w+: not found\); restore an earlier one"):
        job.restore("saved [1]")


def test_a_damaged_layer_is_refused_on_any_layout_and_when_it_is_read_alone(job, state):
    job.save("saved", state)
    [(path, whole)] = [(path, data) for path, data in contents("saved").items() if STACK[1, 0, :2].tobytes() in data]
    flip_a_bit(path, whole.index(STACK[1, 0, :2].tobytes()))
    reader = Reader(Path("saved"))
    np.testing.assert_array_equal(reader.read("params.stack", 2), STACK[2])
    for read in (
        lambda: reader.read("params.stack", 1),
        lambda: reader.read("params.stack"),
        lambda: job_on(pp=2, tp=2).restore("saved"),
    ):
        with pytest.raises(spmdplan.InputError, match=r"saved is damaged: params\.stack does not match its checksum"):
            read()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda about: about["arrays"].remove("step"), "its description does not match its checksum"),
        (lambda about: about["checksums"]["arrays"].pop("step"), "is damaged"),
        (lambda about: about["checksums"].update(version=2), "checksums of version 2, .* upgrade it"),
    ],
)
def test_a_changed_description_is_refused(change, message, job, state):
    job.save("saved", state)
    document = json.loads((path := Path("saved/_CHECKPOINT_METADATA")).read_text())
    change(document["custom_metadata"])
    path.write_text(json.dumps(document))
    with pytest.raises(spmdplan.InputError, match=message):
        job.restore("saved")


def test_a_checkpoint_with_checksums_of_version_1_opens(job):
    shutil.unpack_archive(Path(__file__).with_name("checksums-version-1.zip"), ".")
    assert json.loads(Path("saved/_CHECKPOINT_METADATA").read_text())["custom_metadata"]["checksums"]["version"] == 1
    assert_restores(job, "saved")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "int8", "bool", "complex64"])
def test_a_checksum_is_the_same_on_the_host_and_on_any_mesh_and_sees_entries_change_places(dtype):
    """Random bytes include subnormal numbers and NaNs of all kinds."""
    dtype = jnp.dtype(dtype)
    x = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (2, 70_000 * dtype.itemsize), np.uint8)
    x = x.view(dtype).reshape(2, 4, -1)
    mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("a", "b"))
    split = jax.device_put(x, NamedSharding(mesh, PartitionSpec("a", None, "b")))
    assert checksums.on_devices(split, by_layer=False) == [checksums.on_host(x)]
    assert checksums.on_devices(split, by_layer=True) == list(map(checksums.on_host, x))
    assert checksums.on_host(x[::-1]) != checksums.on_host(x)


def job_in(dtype):
    def loss(w, x, key):
        return (x.astype(dtype) @ w.astype(dtype)).astype("f4").mean()

    return spmdplan.parallelize(lambda key: jnp.ones((4, 4)), loss, optax.sgd(1), np.ones((4, 4), "f4"), **pinned())


def test_a_loss_scale_at_its_floor_is_kept_and_only_another_precision_starts_it_anew():
    half, single = job_in("float16"), job_in("float32")
    state = half.init(jax.random.key(0))
    first = state.loss_scale.item()
    assert first > 1
    half.save("first", state)
    half.save("floor", state._replace(loss_scale=state.loss_scale / first))
    single.save("single", single.init(jax.random.key(0)))
    assert [half.restore(path).loss_scale for path in ("first", "floor", "single")] == [first, 1, first]
    assert single.restore("first").loss_scale == 1

    document = json.loads((path := Path("floor/_CHECKPOINT_METADATA")).read_text())
    del document["custom_metadata"]["is_loss_scaled"], document["custom_metadata"]["checksums"]
    path.write_text(json.dumps(document))
    assert half.restore("floor").loss_scale == first  # with no record, 1 is taken for another precision's


def test_a_checkpoint_is_restored_inside_an_event_loop_as_in_a_notebook(job, state):
    async def cell():
        assert_restores(job, "saved")

    job.save("saved", state)
    asyncio.run(cell())
