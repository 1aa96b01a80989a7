"""Where spmdplan keeps what it can make again."""

import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "spmdplan")


def cache_prefix(folder: str, key: list[Any]) -> Path:
    """Where the files that depend on `key`, and on nothing else, are kept."""
    return cache_folder() / folder / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def state_of(path: Path) -> tuple[str, int, int, int]:
    """Any write to the file changes its `st_ctime`, even one that keeps its size and puts its date back."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def read_facts(prefix: Path) -> dict[str, Any]:
    return json.loads(prefix.with_suffix(".json").read_bytes())


def write_facts(prefix: Path, facts: Mapping[str, Any]) -> None:
    """The file appears whole, since other hosts may share the cache."""
    draft = prefix.with_name(f".{prefix.name}.{uuid.uuid4().hex}")
    draft.write_text(json.dumps(facts), encoding="utf-8")
    draft.replace(prefix.with_suffix(".json"))
