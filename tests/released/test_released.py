"""What a release stored still opens, and what it offered is still there. `make.py` says how the files were made."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from released import make

import spmdplan
from spmdplan.data.encoder import Encoder
from spmdplan.layout.cluster import find_hardware
from support.runs import contents, curve, saved_steps

RELEASE = Path(__file__).with_name("750f3cd")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
SURFACE = json.loads((RELEASE / "surface.json").read_text())


@pytest.fixture
def unpacked():
    shutil.unpack_archive(RELEASE / "files.zip", ".")


@pytest.mark.every_jax
def test_a_run_resumes_under_its_saved_plan_and_hardware_file_to_the_losses_that_the_release_gave(unpacked):
    run = spmdplan.train("run.toml", {"cluster.device": "hardware.toml", "parallel": None}, plan="plan.json")
    assert curve(run) == pytest.approx(EXPECTED["run"]["losses"], abs=1e-5)
    assert saved_steps("run") == [2, 4, 5] and not Path("run.earlier-1").exists()
    saved, ran = json.loads(Path("plan.json").read_text()), run.plan.to_dict()
    ran["mesh_order"].remove("ep")  # an axis that came later
    later = {"ep": 1, "remat_layers": 2, "offload": "none"}
    assert (ran["layout"], ran["mesh_order"]) == (saved["layout"] | later, saved["mesh_order"])
    assert {path: own["spec"] for path, own in ran["shardings"].items()} == saved["specs"]


def test_a_run_evaluates_to_the_loss_that_the_release_gave_and_exports(unpacked):
    found = spmdplan.evaluate("run", {"data.path": "corpus.jsonl", "cluster.devices": 1})
    assert found.loss == pytest.approx(EXPECTED["run"]["held_out_loss"], abs=1e-5)
    assert (spmdplan.export("run", "hub") / "tokenizer.json").read_bytes() == Path("tokenizer.json").read_bytes()


def test_a_run_that_kept_documents_apart_evaluates_without_that_on_the_same_split(unpacked):
    found = spmdplan.evaluate("run", {"data.path": "corpus.jsonl", "data.mask_documents": False, "cluster.devices": 1})
    assert found.tokens == round(len(EXPECTED["tokens"]["ids"]) * 0.2) - 1


def test_a_key_that_a_run_left_unset_cannot_be_set_on_resuming(unpacked):
    with pytest.raises(spmdplan.InputError, match=r"model\.head_dim = 8, and the run in run did not set it"):
        spmdplan.train("run.toml", {"model.head_dim": 8})


@pytest.mark.parametrize(
    ("old", "new", "entry"),
    [
        ('"identity"', '"identty"', "identity"),
        ('"data.tokenizer"', '"data.tokeniser"', "identity.data.tokenizer"),
        ('"config"', '"conf"', "config"),
        ('"updates": 2', '"updates": "2"', "updates"),
        ('"pretrained": null', '"pretrained": 1', "pretrained"),
    ],
)
def test_a_damaged_description_is_refused_by_name_though_it_has_no_checksum(old, new, entry, unpacked):
    path = Path("run/checkpoints/2/_CHECKPOINT_METADATA")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(spmdplan.InputError, match=f"2 is damaged: its description has no valid {entry};"):
        spmdplan.export("run", "hub")


@pytest.mark.every_jax
def test_a_saved_job_restores_its_weights_moments_and_carried_state(unpacked):
    job = make.sharded_job()
    state = job.restore("job")
    assert state.step == 3 and state.carried
    assert make.arrays_of(job, state) == EXPECTED["job"]["arrays"]
    assert make.two_more_losses(job, state) == pytest.approx(EXPECTED["job"]["losses"], abs=1e-5)


def test_a_token_cache_is_hit_and_its_text_would_give_the_same_files_again(unpacked, monkeypatch):
    cached = contents("cache")
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "write")
        assert make.corpus_tokens() == EXPECTED["tokens"]
    shutil.rmtree("cache")
    make.corpus_tokens()
    assert contents("cache") == cached


def test_a_calibrated_hardware_file_gives_every_value_that_it_holds(unpacked):
    written = tomllib.loads(Path("hardware.toml").read_text()) | {"name": "cpu (hardware.toml)"}
    read = find_hardware("hardware.toml").model_dump(mode="json")
    assert {key: read[key] for key in written} == written


def positional(parameters):
    return [parameter.rstrip("=") for parameter in parameters if not parameter.startswith("*")]


def test_every_call_of_a_released_name_is_still_valid():
    names = make.surface()["names"]
    for name, released in SURFACE["names"].items():
        today = names[name]
        assert positional(today)[: len(positional(released))] == positional(released), name
        for parameter in released:  # which may have gained a default
            assert parameter in today or f"{parameter}=" in today, (name, parameter)
        for parameter in set(today) - set(released):
            assert parameter.endswith("="), (name, parameter)


@pytest.mark.parametrize("section", ["commands", "keys"])
def test_every_released_flag_and_config_key_is_still_there(section):
    today = make.surface()[section]
    for name, released in SURFACE[section].items():
        assert set(released) <= set(today[name]), name
