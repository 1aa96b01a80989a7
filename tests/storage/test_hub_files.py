"""Hugging Face models as they are stored, and as they fail to arrive."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import load_file, save_file

import spmdplan
from spmdplan.api import job_of
from spmdplan.config.load import load
from spmdplan.data.tokenizer import open_tokenizer
from spmdplan.storage.pretrained import Pretrained
from support.tiny import config
from support.tokens import trained_tokenizer

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    tables = config(model={"vocab": 300, "tie_embeddings": True}, data={"synthetic": True})
    return spmdplan.export(spmdplan.train(tables, {"train.out": folder / "run"}).out, folder / "base")


@pytest.fixture
def base(exported):
    """It stops at id 2, and its tokenizer ends documents with id 0."""
    folder = Path(shutil.copytree(exported, "base"))
    trained_tokenizer(folder / "tokenizer.json")
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"eos_token_id": 2}))
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 7], "top_k": 5}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    Path("a.txt").write_text("the quick brown fox jumps over the lazy dog. " * 99)
    return folder


def tuning(source):
    return config(data={"path": "a.txt"}) | {"model": {"pretrained": str(source)}}


def test_an_export_stops_at_the_id_that_was_trained_and_at_those_of_its_base(base):
    out = spmdplan.export(spmdplan.train(tuning(base), {"data.end_id": 199}).out, "out")
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == [0, 2]
    assert json.loads((out / "generation_config.json").read_text()) == {"eos_token_id": [0, 2, 7], "top_k": 5}


def test_a_tied_table_is_read_under_either_name(base):
    loaded = load(tuning(base))
    shapes = {path: own.shape for path, own in job_of(loaded)._objective.shapes.items()}
    fingerprint, weights = Pretrained(loaded.model, shapes).fingerprint(), load_file(base / "model.safetensors")
    table = weights.pop(TABLE)
    save_file(weights | {HEAD: table}, base / "model.safetensors")
    renamed = Pretrained(loaded.model, shapes)
    assert np.array_equal(renamed.read("tokens"), table) and renamed.fingerprint() == fingerprint
    save_file(weights | {HEAD: table[1:]}, base / "model.safetensors")
    with pytest.raises(spmdplan.InputError, match=r"lm_head\.weight has shape \[299, 32\]"):
        Pretrained(loaded.model, shapes)


def refusal(kind, status, text):
    return kind(text, response=SimpleNamespace(status_code=status, headers={}, request=None))


def hidden(cause):
    """As the hub's client reports most failures."""
    error = errors.LocalEntryNotFoundError("An error happened while trying to locate the file on the Hub")
    error.__cause__ = cause
    return error


@pytest.fixture
def failures(base, monkeypatch):
    """A hub that serves `base` as org/model, as a mirror does. It maps a file to the error that it gets instead."""
    failing = {}

    def download(name, file, revision):
        if file in failing or not (base / file).exists():
            raise failing.get(file) or hidden(refusal(errors.HfHubHTTPError, 404, "404 Not Found"))
        return str(base / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return failing


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (refusal(errors.GatedRepoError, 403, "403 Client Error.\n\nAccess is restricted."), "is restricted.*HF_TOKEN"),
        (hidden(refusal(errors.HfHubHTTPError, 403, "403 Forbidden")), "403 Forbidden.*HF_TOKEN"),
        (hidden(ConnectionError("the name is not known")), "name is not known.*HF_HUB_OFFLINE=1"),
    ],
)
def test_a_file_that_cannot_be_fetched_is_not_taken_for_one_that_is_absent(failures, file, error, message):
    failures[file] = error
    with pytest.raises(spmdplan.InputError, match=f"{file} cannot be had from the hub: .*{message}"):
        spmdplan.train(tuning("org/model"))


def test_a_file_is_absent_if_the_hub_or_a_mirror_says_so_or_an_offline_cache_lacks_it(failures):
    failures["generation_config.json"] = errors.EntryNotFoundError("no such file")
    failures["tokenizer_config.json"] = hidden(errors.OfflineModeIsEnabled("offline"))
    assert open_tokenizer("org/model").end == 0


def test_a_revision_in_the_name_is_sent_to_its_key():
    with pytest.raises(spmdplan.InputError, match=r'name org/model alone, with model\.revision = "abc"'):
        load(tuning("org/model@abc"))
