"""Hardware files, and a cluster built from one."""

import io
import json
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import tomli_w
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from spmdplan.errors import InputError, suggest

FORMAT = 1
GIB = 2**30
_FOLDER = Path(__file__).parent / "hardware"

# The limits keep every price that is made from these values finite.
Positive = Annotated[float, Field(ge=1e-9, le=10**9)]
Share = Annotated[float, Field(ge=1e-9, le=1)]
Count = Annotated[int, Field(ge=1, le=10**9)]
AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Options = dict[str, bool | int | float | str]

# Files of earlier releases lack these keys, so a user's file that leaves one out takes it from ours.
_INHERITED = ("orders_collectives", "clock_ghz", "compiler_options", "host_memory_gib", "host_gb_per_second")
# The first release's files. What a stored file or config took from those, no later file may change.
_FIRST_FILES = ("a100-40", "a100", "b200", "cpu", "h100", "h200", "tpu-v4", "tpu-v5e", "tpu-v5p", "tpu-v6e")
_SAYS_NOTHING = re.compile(r"nvidia|geforce|tesla|sxm\d?|\d+gb?|hbm\w*")  # words that make a device no other kind


class Chip(NamedTuple):
    """What decides which kernels a device runs. A device with only the plain kernels counts as a CPU."""

    platform: str
    architecture: str | None = None


class Hardware(BaseModel):
    """One kind of device. docs/hardware.md gives each constant's meaning."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format: int
    name: str
    platform: Annotated[Literal["cpu", "gpu", "tpu"], AnyCase]
    device_kinds: Annotated[tuple[str, ...], OneOrMore] = ()
    architecture: Annotated[str, AnyCase] | None = None
    unchecked: Annotated[tuple[str, ...], OneOrMore] = ()
    fused_attention: bool = True
    half_tflops: Positive
    float32_tflops: Positive
    matmul_efficiency: Share
    fp8_speedup: Positive = 1.78  # an H100's 1,280 TFLOP/s over its 720, on a model's shapes (SemiAnalysis, 2024)
    attention_efficiency: Share
    matmul_ramp: Positive
    launch_microseconds: Positive
    memory_gib: Positive | None = None
    memory_gb_per_second: Positive
    host_memory_gib: Positive | None = None
    host_gb_per_second: Positive = 20
    lanes: Count = 1
    pool_fraction: Share = 1.0
    devices_per_node: Count
    devices_per_host: Count | None = None
    devices_per_chip: Count = 1
    pcie: bool = False
    pair_gb_per_second: Positive | None = None
    torus_dimensions: Annotated[int, Field(ge=0, le=3)] = 0
    torus_wrap_chips: Count = 1
    link_gb_per_second: Positive
    link_efficiency: Share
    link_hop_microseconds: Positive
    collective_microseconds: Positive
    network_gbit: Positive
    network_efficiency: Share = 1.0
    network_hop_microseconds: Positive
    overlap: Annotated[float, Field(ge=0, le=1)]
    overlaps_network: bool = True
    orders_collectives: bool = False
    weaves_collectives: bool = False
    clock_ghz: Positive | None = None
    compiler_options: Options = {}
    _former_name: str | None = PrivateAttr(None)

    def as_edited_copy(self, file_name: str) -> "Hardware":
        """A user's file that has the name of one of ours, but other values, is shown under a name of its own."""
        return self.model_copy(update={"name": f"{self.name} ({file_name})"}).once_named(self.name)

    def once_named(self, name: str) -> "Hardware":
        """The same hardware, on which a plan that was saved under that name still runs."""
        copy = self.model_copy()
        copy._former_name = name
        return copy

    @property
    def former_name(self) -> str | None:
        return self._former_name

    @field_validator("format")
    @classmethod
    def _is_known(cls, version: int) -> int:
        if version != FORMAT:
            raise ValueError(f"this spmdplan reads only format {FORMAT}")
        return version

    @field_validator("unchecked")
    @classmethod
    def _names_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [key for key in keys if key not in cls.model_fields]:
            raise ValueError(f"{unknown[0]} is not a key; {suggest(unknown[0], cls.model_fields)}")
        return keys

    @property
    def has_fp8(self) -> bool:
        """NVIDIA's GPUs have it from compute capability 8.9 on."""
        found = re.fullmatch(r"sm(\d+)a?", self.architecture or "")
        return bool(found and int(found[1]) >= 89)

    @property
    def chip(self) -> Chip:
        return Chip(self.platform, self.architecture) if self.fused_attention else Chip("cpu")


@dataclass(frozen=True)
class Cluster:
    hardware: Hardware
    devices: int
    # Set in a trial of another cluster's plan: whether that plan's matmuls add gradients to their totals.
    adds_in_matmuls: bool | None = None

    @property
    def sharing(self) -> int:
        """How many devices share what the hardware file describes: simulated ones share their host."""
        return self.devices if self.hardware.platform == "cpu" else 1

    @property
    def capacity_bytes(self) -> int:
        """The pool that JAX allocates from on one device."""
        if self.hardware.memory_gib is None:
            return machine_bytes() // self.sharing
        return max(int(self.hardware.memory_gib * GIB * self.hardware.pool_fraction), 1)

    @property
    def host_capacity_bytes(self) -> int | None:
        """One device's share of its host's memory, if that is known."""
        gib = self.hardware.host_memory_gib
        return None if gib is None else int(gib * GIB)


def machine_bytes() -> int:
    """The memory of the host that this process runs on."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@cache
def known_hardware() -> dict[str, Hardware]:
    return {path.stem: _read(path) for path in sorted(_FOLDER.glob("*.toml"))}


def find_hardware(device: str, key: str = "cluster.device") -> Hardware:
    """The hardware that a user names under this key: one of ours, or the user's own file."""
    known, ours = known_hardware(), our_hardware(device)
    path = Path(device).expanduser()
    if ours and (ours.name in _FIRST_FILES or not is_hardware_file(path)):
        return ours
    if not is_hardware_file(path):
        names = ["auto", *known] if key == "cluster.device" else list(known)
        raise InputError(f"{key} = {device!r} is not known; {suggest(_spelt(device), names)}")
    hardware = _completed(_read(path, key))
    if hardware.memory_gib is None and hardware.platform != "cpu":
        raise InputError(f"{path}: memory_gib is required")
    is_edited_copy = known.get(hardware.name, hardware) != hardware
    return hardware.as_edited_copy(path.name) if is_edited_copy else hardware


def our_hardware(device: str) -> Hardware | None:
    """The file of ours that a name means, in any usual spelling."""
    known, name = known_hardware(), _spelt(device)
    bare = re.sub("^(nvidia-)?(geforce-)?|-sxm[45]?|-80gb?$", "", name)
    bare = re.sub(r"^rtx(?=\d)", "rtx-", re.sub("^(tpu-?)?v?7x$", "tpu-v7", bare))
    spellings = name, f"tpu-{name}", name.removesuffix("gb"), bare
    return next((known[spelling] for spelling in spellings if spelling in known), None)


def _spelt(device: str) -> str:
    return device.strip().lower().replace("_", "-").replace(" ", "-")


def _completed(hardware: Hardware) -> Hardware:
    """Fills in keys that a user's file leaves out, from our file of the same architecture or kind, or the A100's."""
    known = {name: known_hardware()[name] for name in _FIRST_FILES}
    alike = [own for own in known.values() if hardware.architecture and own.architecture == hardware.architecture]
    alike += filter(None, map(once_recognised, hardware.device_kinds))
    if hardware.platform == "gpu":
        alike.append(known["a100"])
    if not alike:
        return hardware
    missing = (key for key in _INHERITED if key not in hardware.model_fields_set)
    return hardware.model_copy(update={key: getattr(alike[0], key) for key in missing})


def is_hardware_file(path: Path) -> bool:
    return path.suffix.lower() == ".toml" or (path.name.lower() not in ("auto", *_FIRST_FILES) and os.path.isfile(path))


def hardware_text(hardware: Hardware, heading: str, comments: Mapping[str, str]) -> str:
    """A hardware file, with a comment beside some keys."""
    lines = [f"# {line}" for line in heading.splitlines()]
    for key, value in hardware.model_dump(exclude_none=True, exclude={"compiler_options"}).items():
        written = json.dumps(float(f"{value:.4g}") if isinstance(value, float) else value, ensure_ascii=False)
        lines.append(f"{key} = {written}" + (f"  # {comments[key]}" if key in comments else ""))
    return "\n".join([*lines, "", tomli_w.dumps({"compiler_options": hardware.compiler_options})])


def recognise(device_kind: str) -> Hardware | None:
    """The hardware that JAX reports under this name. One more word, such as "PCIe" or "MIG", makes it another."""
    if not (hardware := nearest_hardware(device_kind)) or (is_on_pcie(device_kind) and not hardware.pcie):
        return None
    others = (_words(device_kind) - _words(kind) for kind in hardware.device_kinds)
    return hardware if any(all(map(_SAYS_NOTHING.fullmatch, words)) for words in others) else None


def nearest_hardware(device_kind: str) -> Hardware | None:
    """The hardware with the longest of the `device_kinds` whose every word is in this name."""
    matches = [
        (len(kind), hardware)
        for hardware in known_hardware().values()
        for kind in hardware.device_kinds
        if _words(kind) <= _words(device_kind)
    ]
    return max(matches, key=lambda match: match[0])[1] if matches else None


def is_on_pcie(device_kind: str) -> bool:
    return bool(_words(device_kind) & {"pcie", "nvl"})


def once_recognised(device_kind: str) -> Hardware | None:
    """What the first release took a device for, by any part of its name."""
    known, name = known_hardware(), device_kind.lower()
    parts = [(kind.lower(), own) for own in _FIRST_FILES for kind in known[own].device_kinds] + [("tpu v6", "tpu-v6e")]
    matches = [(len(part), own) for part, own in parts if part in name]
    return known[max(matches, key=lambda match: match[0])[1]] if matches else None


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def _read(path: Path, named_by: str = "cluster.device") -> Hardware:
    try:
        raw = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
        hardware = Hardware.model_validate(tomllib.loads(text))
    except OSError as error:
        raise InputError(f"{named_by}: cannot read {path}: {error.strerror}") from None
    except ValidationError as error:
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        key = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            raise InputError(f"{path}: {key} is not a key; {suggest(key, Hardware.model_fields)}") from None
        if key == "compiler_options" and len(first["loc"]) > 1:
            raise InputError(f"{path}: {key}.{first['loc'][1]} must be true, false, a number or a string") from None
        raise InputError(f"{path}: {key}: {first.get('ctx', {}).get('error', first['msg'].lower())}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply; a hardware file has no list inside a list") from None
    except ValueError as error:
        raise InputError(f"{path} is not a TOML hardware file: {error}") from None
    if misplaced := [key for key in hardware.compiler_options if key in Hardware.model_fields]:
        raise InputError(f"{path}: {misplaced[0]} is not a compiler option; move it above [compiler_options]")
    return hardware
