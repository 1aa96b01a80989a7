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
_SHARING_SECONDS = 20  # that a network file system may take to show one host what another wrote


@dataclass(frozen=True)
class Folder:
    path: Path

    checkpoints = property(lambda self: self.path / "checkpoints")
    metrics = property(lambda self: self.path / "metrics.jsonl")
    tokenizer = property(lambda self: self.path / "tokenizer")
    tensorboard = property(lambda self: self.path / "tensorboard")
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

        `base` is what `model.config` names.
        """
        with self._writing():
            if step == 0:
                self._move_aside()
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

    def prune(self, keep: int) -> None:
        with self._writing():
            for step in self.steps()[:-keep]:  # renamed first, so that half of one never passes for a checkpoint
                shutil.rmtree(self.checkpoint(step).rename(self.checkpoints / f"{step}.pruned"))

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
        aside = self._place_for_earlier_run()
        aside.mkdir()
        for path in earlier:
            path.rename(aside / path.name)
        print(one_line(f"Moved the earlier run to {aside}"))

    def _place_for_earlier_run(self) -> Path:
        """A new name beside the folder, or inside it if it is a volume of its own or its parent is read-only."""
        home = self.path.resolve()
        is_inside = os.path.ismount(home) or not os.access(home.parent, os.W_OK)
        stem = home / "earlier" if is_inside else home.with_name(f"{home.name}.earlier")
        places = (Path(f"{stem}-{number}") for number in itertools.count(1))
        return next(place for place in places if not place.exists())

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
