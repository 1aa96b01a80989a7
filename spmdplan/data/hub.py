"""Files of a Hugging Face model, from a folder or the hub. Only data is fetched: no code, and no pickle."""

import json
import os
import re
from pathlib import Path
from typing import Any

from spmdplan.data.text import decode
from spmdplan.errors import InputError


def is_local(source: str, folder: Path = Path()) -> bool:
    """Whether `source` names a path, and not a model on the hub."""
    is_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source) and not source.endswith(".json")
    return not is_name or os.path.exists(folder / source)


def hub_file(source: str, name: str, revision: str | None = None) -> Path:
    """`revision` is a branch, a tag or a commit on the hub."""
    if is_local(source):
        if not (folder := Path(source).expanduser()).is_dir():
            raise InputError(f"{source} is not a folder")
        if not (folder / name).is_file():
            advice = "; it is a run, so `spmdplan export` it first" if (folder / "checkpoints").is_dir() else ""
            raise InputError(f"{source} has no {name}{advice}")
        return folder / name
    from huggingface_hub import errors, hf_hub_download  # slow to import

    try:
        return Path(hf_hub_download(source, name, revision=revision))
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        file = f"{name} at revision {revision!r}" if revision else name
        raise InputError(f"{source} is no folder here, and its {file} cannot be had from the hub: {cause}") from None


def commit_of(fetched: Path) -> str | None:
    """The hub's client keeps a file in a folder that is named after its commit."""
    return fetched.parent.name if re.fullmatch(r"[0-9a-f]{40}", fetched.parent.name) else None


def optional_file(source: str, name: str, revision: str | None = None) -> Path | None:
    """None on any failure, since offline or behind a mirror a missing file looks like any other failure."""
    try:
        return hub_file(source, name, revision)
    except InputError:
        return None


def read_json(path: Path) -> dict[str, Any]:
    try:
        text = decode(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold a JSON object")
    return document
