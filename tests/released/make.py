"""Writes the files of a release that the tests beside this script open. The tests never run it.

    git worktree add ../release 750f3cd
    ln -s models ../release/spmdplan_models
    PYTHONPATH=../release python tests/released/make.py tests/released/750f3cd

The release writes every file. The only edit is that the name of the scratch folder becomes /example.
"""

import dataclasses
import inspect
import json
import os
import shutil
import sys
import tempfile
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import optax
import tokenizers
import tomli_w
import typer
from flax import nnx

import spmdplan
from spmdplan import cli
from spmdplan.config.load import load
from spmdplan.config.schema import TABLES
from spmdplan.training.feed import Feed
from spmdplan_models.gpt import GPTSizes
from spmdplan_models.llama import LlamaSizes

WORDS = ["<eos>", "the", "a", "cat", "dog", "naïve", "sees", "hears", "第二", "and"]
RUN = {
    "model": {"family": "gpt", "layers": 2, "hidden": 8, "heads": 2, "ffn": 8, "vocab": 11, "dropout": 0.1},
    "data": {
        "path": "corpus.jsonl",
        "tokenizer": "tokenizer.json",
        "seq_len": 8,
        "mask_documents": True,
        "eval_fraction": 0.2,
    },
    "train": {"steps": 5, "global_batch": 4, "save_every": 2, "out": "run"},
    "optimizer": {"lr": 0.05, "warmup_steps": 1},
    "cluster": {"device": "cpu", "devices": 4},
    "parallel": {"dp": 2, "tp": 2, "zero": 1, "microbatches": 1, "remat": "none", "sequence_parallel": False},
}
BATCH = np.linspace(-1, 2, 8 * 6, dtype="f4").reshape(8, 6) ** 2


class Normalized(nnx.Module):
    """Its batch statistics are carried state, and its width of 7 is stored padded."""

    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.first, self.norm = nnx.Linear(6, 7, use_bias=False, rngs=rngs), nnx.BatchNorm(7, rngs=rngs)
        self.last = nnx.Linear(7, 2, rngs=rngs)

    def loss(self, batch, key):
        return ((self.last(jax.nn.tanh(self.norm(self.first(batch)))) - batch[:, :2]) ** 2).mean()


def sharded_job():
    cluster = {"device": "cpu", "devices": 2}
    return spmdplan.parallelize(Normalized, Normalized.loss, optax.adam(0.05), BATCH, cluster, fsdp=2)


def arrays_of(job, state):
    """The weights and the batch statistics."""
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(job.params(state))]


def two_more_losses(job, state):
    state, first = job.step(state, BATCH)
    _, second = job.step(state, BATCH)
    return [float(first["loss"]), float(second["loss"])]


@contextmanager
def corpus_left_untouched():
    """A token cache is keyed by the text's place and dates, which no archive can keep. This holds them still."""
    resolve, stat = Path.resolve, Path.stat

    def fixed_place(path, *arguments, **options):
        return Path("/example", path.name) if path.name == "corpus.jsonl" else resolve(path, *arguments, **options)

    def fixed_dates(path, **options):
        status = stat(path, **options)
        if path.name != "corpus.jsonl":
            return status
        return SimpleNamespace(st_mode=status.st_mode, st_size=status.st_size, st_mtime_ns=1, st_ctime_ns=2)

    with mock.patch.object(Path, "resolve", fixed_place), mock.patch.object(Path, "stat", fixed_dates):
        yield


def corpus_tokens():
    with corpus_left_untouched():
        [stream] = Feed(load("run.toml", {"data.eval_path": "corpus.jsonl", "data.eval_fraction": 0})).held_out()
    starts = np.flatnonzero(stream.opens_document(0, len(stream)))
    return {"ids": stream.read(0, len(stream)).tolist(), "document_starts": starts.tolist()}


def surface():
    """Each public name with its parameters, each command with its flags, and each table with its keys."""
    names = {
        f"{module.__name__}.{name}": _parameters(getattr(module, name))
        for module in (spmdplan, spmdplan.nn)
        for name in module.__all__
    }
    for returned in ("Audit", "Evaluation", "Job", "Plan", "Run", "Verification"):
        names[f"spmdplan.{returned}"] = []  # their constructors are private
    for method in ("init", "step", "params", "verify", "audit", "save", "restore"):
        names[f"spmdplan.Job.{method}"] = _parameters(getattr(spmdplan.Job, method))
    root = typer.main.get_command(cli.app)
    commands = {name: _flags(command) for name, command in ({"spmdplan": root} | root.commands).items()}
    keys = {name: list(table.model_fields) for name, table in TABLES.items()}
    for family, sizes in (("gpt", GPTSizes), ("llama", LlamaSizes)):
        keys[f"model ({family})"] = [field.name for field in dataclasses.fields(sizes)]
    return {"names": names, "commands": commands, "keys": keys}


def _parameters(value):
    """As in a signature: `name=` has a default, and `*, name` can be given only by keyword."""
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if is_error or not (inspect.isclass(value) or inspect.isroutine(value)):
        return []
    if inspect.isclass(value) and issubclass(value, nnx.Module):  # whose metaclass takes any arguments
        return _parameters(value.__init__)[1:]
    marks = {"KEYWORD_ONLY": "*, ", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(parameter.kind.name, "") + name + ("" if parameter.default is parameter.empty else "=")
        for name, parameter in inspect.signature(value).parameters.items()
    ]


def _flags(command):
    return [spelling for parameter in command.params for spelling in parameter.opts]


def _write_inputs():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save("tokenizer.json")
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS[1:], rng.integers(2, 12))) for _ in range(20)]
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    Path("run.toml").write_text(tomli_w.dumps(RUN))


def _write_run():
    """Leaves the run as a crash after step 2's save would, and returns what the release makes of it from there."""
    spmdplan.train("run.toml")
    for step in (4, 5):
        shutil.rmtree(f"run/checkpoints/{step}")
    loss = spmdplan.evaluate("run").loss
    shutil.copytree("run", "continued")
    metrics = spmdplan.train("run.toml", {"train.out": "continued"}).metrics
    shutil.rmtree("continued")
    return {"held_out_loss": loss, "losses": [line["loss"] for line in metrics]}


def _write_job():
    job = sharded_job()
    state = job.init(jax.random.key(0))
    for _ in range(3):
        state, _ = job.step(state, BATCH)
    job.save("job", state)
    return {"arrays": arrays_of(job, state), "losses": two_more_losses(job, job.restore("job"))}


def main(dest):
    spmdplan.simulate(4)
    dest.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as other_cache:
        os.chdir(scratch)
        _write_inputs()
        os.environ["XDG_CACHE_HOME"] = "cache"
        expected = {"tokens": corpus_tokens()}
        os.environ["XDG_CACHE_HOME"] = other_cache
        expected |= {"run": _write_run(), "job": _write_job()}
        spmdplan.calibrate("hardware.toml", devices=4)
        spmdplan.plan("run.toml", {"cluster.device": "hardware.toml"}).save("plan.json")
        with zipfile.ZipFile(dest / "files.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(filter(Path.is_file, Path().rglob("*"))):
                archive.writestr(str(path), path.read_bytes().replace(os.getcwd().encode(), b"/example"))
    (dest / "expected.json").write_text(json.dumps(expected) + "\n")
    sections = (
        f'"{title}": {{\n' + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}"
        for title, entries in surface().items()
    )
    (dest / "surface.json").write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
