"""A family that adds a key and a parameter to Llama."""

import json
import sys
from dataclasses import dataclass

import jax.numpy as jnp
import pytest
from flax import nnx

import spmdplan
from spmdplan.storage.checkpoint import Reader
from spmdplan_models.llama import Llama, LlamaSizes
from support.tiny import config

FAMILY = "own_family:Gained"
TABLES = config(model={"family": FAMILY, "layers": 1}, train={"steps": 1})


@dataclass(frozen=True, kw_only=True)
class GainedSizes(LlamaSizes):
    cap: float | None = None
    windows: tuple[int, ...] = (4, 8)


class Gained(Llama):
    sizes_type = GainedSizes

    def __init__(self, sizes, key, dtype):
        super().__init__(sizes, key, dtype)
        self.gain = nnx.Param(jnp.ones(sizes.hidden))

    def unembed(self, x):
        x, table = super().unembed(x)
        return x * self.gain[...], table


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("gained")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "own_family", sys.modules[__name__])
        yield spmdplan.train(TABLES, {"train.out": home, "data.synthetic": True})


def test_a_key_that_was_none_cannot_be_set_on_resuming_and_a_tuple_is_no_change(run):
    same = {"train.out": run.out, "data.synthetic": True}
    assert Reader(run.out / "checkpoints/1").about["identity"]["model.cap"] is None
    assert spmdplan.train(TABLES, same).metrics == run.metrics
    with pytest.raises(spmdplan.InputError, match=r"model\.cap = 30.0, and the run in .* did not set it; put it back"):
        spmdplan.train(TABLES, same | {"model.cap": 30, "train.steps": 2})


def test_a_parameter_that_hugging_face_has_no_place_for_stops_an_export_and_an_import(run, tmp_path):
    with pytest.raises(spmdplan.InputError, match=r"hub\.tensors leaves out: gain;"):
        spmdplan.export(run.out, "hub")
    assert not list(tmp_path.iterdir())

    settings = Llama.hub.config(LlamaSizes(layers=1, hidden=32, heads=4, ffn=48, vocab=256), 16)
    (tmp_path / "config.json").write_text(json.dumps(settings | {"model_type": "llama"}))
    tuning = config(data={"synthetic": True}) | {"model": {"family": FAMILY, "pretrained": tmp_path}}
    with pytest.raises(spmdplan.InputError, match=r"hub\.tensors leaves out: gain;"):
        spmdplan.train(tuning)


def test_a_runs_checkpoint_records_whether_its_loss_was_scaled(run):
    assert Reader(run.out / "checkpoints/1").about["is_loss_scaled"] is False
