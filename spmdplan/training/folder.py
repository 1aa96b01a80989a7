"""A run's folder."""

import fcntl
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from spmdplan.errors import InputError
from spmdplan.report.units import printable

_FILES = ("metrics.jsonl", "plan.json")


@contextmanager
def start_run(out: Path, plan: Mapping[str, Any]) -> Iterator[TextIO]:
    """Writes the plan, and gives the open metrics file. An earlier run is moved aside, never overwritten."""
    try:
        _move_aside(out)
        out.mkdir(parents=True, exist_ok=True)
        metrics = (out / "metrics.jsonl").open("x", encoding="utf-8")
    except OSError as error:
        raise InputError(f"train.out: cannot write to {out}: {error.strerror}") from None
    with metrics:
        _lock(metrics, out)
        (out / "plan.json").write_text(json.dumps(plan, indent=2) + "\n", encoding="utf-8")
        yield metrics


def _lock(file: TextIO, out: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"train.out: another run is writing to {out}; wait for it, or use another folder") from None
    except OSError:
        return  # some network file systems have no locks


def _move_aside(out: Path) -> None:
    """Moves only the run's own files, since the folder may hold the user's too."""
    earlier = [out / name for name in _FILES if (out / name).exists()]
    if not earlier:
        return
    with earlier[0].open("a", encoding="utf-8") as file:
        _lock(file, out)
    home = Path(os.path.abspath(out))
    aside = next(path for n in itertools.count(1) if not (path := home.with_name(f"{home.name}.{n}")).exists())
    aside.mkdir()
    for path in earlier:
        path.rename(aside / path.name)
    print(printable(f"Moved the earlier run to {aside}"))
