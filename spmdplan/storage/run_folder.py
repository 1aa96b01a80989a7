"""A run's folder. Only the first host writes to it, apart from each host's share of a checkpoint."""

import fcntl
import itertools
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmdplan.config.base import RUN_COPY, Base
from spmdplan.config.values import whole_number
from spmdplan.data.tokenizer import FILES, Tokenizer
from spmdplan.errors import InputError
from spmdplan.report.units import one_line
from spmdplan.runtime import hosts

_LOCK, _PLAN, _CONFIG = ".lock", "plan.json", "resolved-config.toml"
_WANDB = "wandb-run.json"
_SHARING_SECONDS = 20  # that a network file system may take to show one host what another wrote


@dataclass(frozen=True)
class Folder:
    path: Path

    checkpoints = property(lambda self: self.path / "checkpoints")
    metrics = property(lambda self: self.path / "metrics.jsonl")
    tokenizer = property(lambda self: self.path / "tokenizer")
    tensorboard = property(lambda self: self.path / "tensorboard")
    wandb = property(lambda self: self.path / "wandb")
    profile = property(lambda self: self.path / "profile")

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, in order."""
        names = os.listdir(self.checkpoints) if self.checkpoints.is_dir() else []
        return sorted(int(name) for name in names if re.fullmatch(r"[1-9][0-9]*", name))

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / str(step)

    def lines(self) -> list[dict[str, Any]]:
        """Every line of the metrics that can be read. A crash or an editor may have left others among them."""
        written = self.metrics.read_bytes().splitlines() if self.metrics.is_file() else []
        return [line for line in map(_metrics_line, written) if line is not None]

    @contextmanager
    def locked(self, is_shared: bool) -> Iterator[None]:
        """Keeps other runs out of the folder. With `is_shared`, every host must also see the first host's lock file."""
        token = hosts.exchanged(uuid.uuid4().hex)[0]
        with ExitStack() as stack:

            def take() -> None:
                with self._writing():
                    self.path.mkdir(parents=True, exist_ok=True)
                    file = stack.enter_context((self.path / _LOCK).open("ab", buffering=0))
                    self._lock(file)
                    file.truncate(0)
                    file.write(token.encode())
                    os.fsync(file.fileno())

            hosts.on_first(take)
            hosts.together(lambda: self._wait_for_token(token) if is_shared and not hosts.is_first() else None)
            yield

    def begin(
        self, step: int, plan: Mapping[str, Any], config: str, tokenizer: Tokenizer | None, base: Base | None = None
    ) -> None:
        """Prepares the folder for the step after `step`. If `step` is 0, an earlier run is moved aside.

        So are any checkpoints after `step`. `base` is what `model.config` names.
        """
        with self._writing():
            if step == 0:
                self._move_aside()
            elif later := [own for own in self.steps() if own > step]:
                self._move_ending_aside(step, later)
            if self.checkpoints.is_dir():
                for path in self.checkpoints.iterdir():
                    if re.fullmatch(r"\d+\.(orbax-checkpoint-tmp.*|pruned)", path.name):  # what a crash left
                        shutil.rmtree(path)
            if self.metrics.exists():
                self._end_metrics_at(step)
            self._replace(_PLAN, json.dumps(plan, indent=2) + "\n")
            self._replace(_CONFIG, config)
            if base:
                self._replace(RUN_COPY, base.text())
            if tokenizer:
                self._save_tokenizer(tokenizer)

    def prune(self, keep: int, spared: int = 0) -> None:
        with self._writing():
            for step in self.steps()[:-keep]:
                if step != spared:  # It is renamed first, so that half of one never passes for a checkpoint.
                    shutil.rmtree(self.checkpoint(step).rename(self.checkpoints / f"{step}.pruned"))

    def amend(self, line: Mapping[str, Any]) -> None:
        """Replaces the line of that step."""
        lines = (line if own["step"] == line["step"] else own for own in self.lines())
        with self._writing():
            self._replace(self.metrics.name, "".join(json.dumps(own) + "\n" for own in lines))

    def wandb_id(self) -> str:
        """The same at each start, wherever the folder is moved. A copy beside its original gets its own."""
        home, record = str(self.path.resolve()), _wandb_record(self.path)
        is_copy = record and record["folder"] != home and _wandb_record(Path(record["folder"])) == record
        name = record["id"] if record and not is_copy else uuid.uuid4().hex
        self._replace(_WANDB, json.dumps({"format": 1, "id": name, "folder": home}) + "\n")
        return name

    def unused_name(self, suffix: str) -> "Folder":
        """A new one beside the folder, or inside it if it is a volume of its own or its parent is read-only."""
        home = self.path.resolve()
        is_inside = os.path.ismount(home) or not os.access(home.parent, os.W_OK)
        stem = home / suffix if is_inside else home.with_name(f"{home.name}.{suffix}")
        places = (Path(f"{stem}-{number}") for number in itertools.count(1))
        return Folder(next(place for place in places if not place.exists()))

    def _end_metrics_at(self, step: int) -> None:
        kept = "".join(json.dumps(line) + "\n" for line in self.lines() if line["step"] <= step)
        if self.metrics.read_bytes().startswith(kept.encode()):
            os.truncate(self.metrics, len(kept))  # it stays the same file, so `tail -f` goes on
        else:
            self._replace(self.metrics.name, kept)

    def _lock(self, file: Any) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"train.out: another run is writing to {self.path}; wait for it, or use another folder"
            ) from None
        except OSError:
            return  # some network file systems have no locks

    def _wait_for_token(self, token: str) -> None:
        deadline, lock = time.monotonic() + _SHARING_SECONDS, self.path / _LOCK
        while not (lock.is_file() and lock.read_bytes() == token.encode()):
            if time.monotonic() > deadline:
                raise InputError(f"train.out: {self.path} is not the first host's; checkpoints need a shared folder")
            time.sleep(0.2)

    def _move_aside(self) -> None:
        """Moves only the run's own names, since the folder may hold the user's files too."""
        records = self.path / _PLAN, self.path / _CONFIG, self.metrics
        others = self.checkpoints, self.tokenizer, self.tensorboard, self.profile, self.path / RUN_COPY
        earlier = [path for path in (*others, *records) if _holds_anything(path)]
        if not earlier:
            return
        if not any(path in records for path in earlier) and not self.steps():
            raise InputError(f"train.out: {earlier[0]} is not a run's, and a run needs that name; use another folder")
        aside = self.unused_name("earlier").path
        aside.mkdir()
        for path in earlier + self._wandb_files():
            path.rename(aside / path.name)
        print(one_line(f"Moved the earlier run to {aside}"))

    def _move_ending_aside(self, step: int, later: list[int]) -> None:
        """The later checkpoints become a run of their own, with copies of all that `eval` and `export` read."""
        aside = self.unused_name("earlier")
        aside.checkpoints.mkdir(parents=True)
        for name in (_PLAN, _CONFIG, RUN_COPY, self.metrics.name):
            if (self.path / name).is_file():
                shutil.copy(self.path / name, aside.path)
        for path in filter(Path.is_dir, (self.tokenizer, self.tensorboard)):
            shutil.copytree(path, aside.path / path.name)
        for path in self._wandb_files():  # W&B cannot take steps back, so its run ends with them
            path.rename(aside.path / path.name)
        for own in later:
            self.checkpoint(own).rename(aside.checkpoint(own))
        print(one_line(f"Moved the earlier schedule's decay, steps {step + 1} to {later[-1]}, to {aside.path}"))

    def _wandb_files(self) -> list[Path]:
        """Without the record, a folder named `wandb` is the user's own."""
        paths = [self.wandb, self.path / _WANDB]
        return [path for path in paths if path.exists()] if paths[-1].exists() else []

    def _save_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Replaces the run's copy, since a run on token ids may be resumed with another tokenizer."""
        draft = self.path / ".tokenizer.new"
        shutil.rmtree(draft, ignore_errors=True)
        tokenizer.save(draft)
        if draft.exists():
            self.tokenizer.mkdir(exist_ok=True)
            names = {path.replace(self.tokenizer / path.name).name for path in list(draft.iterdir())}
            for name in set(FILES) - names:
                (self.tokenizer / name).unlink(missing_ok=True)
            draft.rmdir()

    def _replace(self, name: str, text: str) -> None:
        draft = self.path / f".{name}.new"
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"train.out: cannot write to {self.path}: {error.strerror}") from None


def _metrics_line(written: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(written)
        return line | {"step": whole_number(line["step"])}
    except (ValueError, KeyError, TypeError, RecursionError):
        return None


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.path.lexists(path)


def _wandb_record(folder: Path) -> dict[str, str] | None:
    return json.loads((folder / _WANDB).read_bytes()) if os.path.isfile(folder / _WANDB) else None
