"""A run as its checkpoint describes it, for the commands that come after training."""

import itertools
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from spmdplan.config.load import Config, load
from spmdplan.data.tokenizer import BYTES, Tokenizer, open_tokenizer
from spmdplan.errors import InputError
from spmdplan.storage.checkpoint import Reader
from spmdplan.storage.run_folder import Folder

_SETTABLE = ("data", "cluster", "parallel", "train.precision", "train.global_batch")


class StoredRun:
    def __init__(self, path: Path, step: int | None) -> None:
        """The newest checkpoint, unless `step` names another."""
        self.folder = Folder(path)
        if not (steps := self.folder.steps()):
            cause = "has no checkpoint" if path.is_dir() else "is not a folder"
            raise InputError(f"{path} {cause}; name the folder that was a run's train.out, and any step with --step")
        if step is not None and step not in steps:
            raise InputError(f"{path} has no checkpoint of step {step}; use one of {', '.join(map(str, steps))}")
        self.step = step or steps[-1]
        self.reader = open_checkpoint(self.folder, self.step)

    def config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        """The run's own, with its own copy of the tokenizer, no pins, and no dropout."""
        overrides, tables = overrides or {}, self.reader.about["config"]
        if fixed := [key for key in overrides if not any(key == own or key.startswith(f"{own}.") for own in _SETTABLE)]:
            raise InputError(f"{fixed[0]} cannot be set on a stored run; these can: {', '.join(_SETTABLE)}")
        data = tables["data"] | {"tokenizer": self._tokenizer_source()}
        data |= {"eval_fraction": 0} if overrides.get("data.eval_path") else {}
        config = load(tables | {"data": data, "parallel": {}}, overrides)
        return replace(config, model=replace(config.model, sizes=replace(config.model.sizes, dropout=0.0)))

    def tokenizer(self) -> Tokenizer | None:
        source = self._tokenizer_source()
        return open_tokenizer(source) if source else None

    def _tokenizer_source(self) -> str | None:
        digest = self.reader.about["identity"]["data.tokenizer"]
        return digest if digest in (None, BYTES) else str(self.folder.tokenizer.absolute())


def open_checkpoint(folder: Folder, step: int) -> Reader:
    reader = Reader(folder.checkpoint(step), _way_back(folder, step))
    if reader.about.get("step") != step:
        raise InputError(f"{reader.path} was not saved by `train` at step {step}; move it away")
    return reader


def _way_back(folder: Folder, step: int) -> str:
    if not (earlier := [own for own in folder.steps() if own < step]):
        return "there is no earlier checkpoint, and `train --fresh` starts again"
    path = str(folder.checkpoint(step).absolute())
    names = (f"{path}.damaged" if n == 1 else f"{path}.damaged-{n}" for n in itertools.count(1))
    move = shlex.join(["mv", path, next(itertools.filterfalse(os.path.lexists, names))])
    return f"to use step {earlier[-1]}, give eval, sample or export --step {earlier[-1]}, or before train run: {move}"
