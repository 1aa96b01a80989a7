import os
import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import jax
import pytest

import spmdplan
from spmdplan.config.cluster import _hardware_of, resolve_cluster
from spmdplan.config.schema import ClusterTable
from spmdplan.layout.cluster import GIB, Chip, find_hardware
from support.tiny import config, hardware_file


def attached(platform, **fields):
    return SimpleNamespace(platform=platform, device_kind="New chip", memory_stats=dict, **fields)


def test_an_unknown_tpu_borrows_rates_and_no_compiler_options():
    hardware = _hardware_of(attached("tpu"))
    assert (hardware.name, hardware.compiler_options) == ("New chip, priced as tpu-v6e", {})


def test_an_unknown_gpu_is_planned_with_the_kernels_that_it_will_run():
    assert _hardware_of(attached("gpu", compute_capability="9.0")).chip == Chip("gpu", "sm90")
    assert _hardware_of(attached("gpu", compute_capability="7.5")).chip == Chip("cpu")


def test_training_names_a_compiler_option_that_it_drops(capsys):
    cluster = {"device": hardware_file(compiler_options={"xla_misspelt": True}), "devices": 1}
    assert spmdplan.train(config(cluster=cluster, model={"layers": 1}, train={"steps": 1})).metrics
    assert "dropped the option xla_misspelt" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("memory_gib = 40", r"memory_gib is not a compiler option; move it above \[compiler_options\]"),
        ('xla_disable_hlo_passes = ["a"]', "compiler_options.xla_disable_hlo_passes must be true, false, a number or"),
    ],
)
def test_a_line_added_to_the_end_of_a_hardware_file_is_refused_if_it_is_no_option(line, message):
    path = Path(hardware_file())
    path.write_text(f"{path.read_text()}\n{line}\n")
    with pytest.raises(spmdplan.InputError, match=message):
        find_hardware(str(path))


def test_our_share_of_a_card_is_set_only_while_jax_starts_and_changes_no_later_plan(monkeypatch):
    for variable in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(variable, raising=False)
    seen, devices = [], jax.devices
    monkeypatch.setattr(jax, "devices", lambda: seen.append(os.environ.get("XLA_CLIENT_MEM_FRACTION")) or devices())
    resolve_cluster(ClusterTable())
    assert seen == ["0.92"]
    half = ClusterTable(device=hardware_file("h100", pool_fraction=0.5), devices=8)
    assert resolve_cluster(half).capacity_bytes == pytest.approx(39.6 * GIB)


def edited(**values):
    """A copy of the H100's file, with some values written otherwise."""
    path = Path(hardware_file("h100"))
    for key, value in values.items():
        path.write_text(re.sub(f"(?m)^{key} = .*", f"{key} = {value}", path.read_text()))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hardware_file_is_read_as_its_writer_meant_like_a_config(encoding):
    path = edited(format='"1"', platform='"GPU"', architecture='"SM90"', memory_gib='"79.2"', device_kinds='"H100"')
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    expected = find_hardware("h100").model_dump() | {"device_kinds": ("H100",), "name": ANY}
    assert find_hardware(str(path)).model_dump() == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"format": 2}, "reads only format 1"),
        ({"memory_gib": 1e308}, "memory_gib: .* 1000000000"),
        ({"pool_fraction": 1e-320}, "pool_fraction: .* 0.000000001"),
        ({"lanes": 10**400}, "lanes: .* 1000000000"),
        ({"device_kinds": "[" * 5000 + "]" * 5000}, "is nested too deeply"),
    ],
)
def test_a_hardware_value_beyond_its_limit_is_refused_with_the_limit(values, message):
    with pytest.raises(spmdplan.InputError, match=message):
        find_hardware(str(edited(**values)))


def test_a_pool_of_under_a_byte_does_not_fit():
    assert not spmdplan.plan(config(cluster={"device": "h100", "memory_gib": 1e-9})).fits
