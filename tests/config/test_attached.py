"""Accelerators that are attached, as JAX would report them."""

from types import SimpleNamespace

import jax
import pytest

import spmdplan
from spmdplan.api import job_of
from spmdplan.config.cluster import attached_cluster, attached_devices, resolve_cluster
from spmdplan.config.load import load
from spmdplan.config.schema import ClusterTable
from spmdplan.layout import host_memory
from spmdplan.planner.saved import SavedPlan
from support.tiny import config, hardware_file


@pytest.fixture
def attach(monkeypatch):
    def attach(kind, nodes=(1,), capability="9.0"):
        platform = "tpu" if kind.startswith("TPU") else "gpu"
        alike = {"platform": platform, "device_kind": kind, "compute_capability": capability, "memory_stats": dict}
        slices = [index for index, size in enumerate(nodes) for _ in range(size)]
        devices = [SimpleNamespace(process_index=0, slice_index=index, **alike) for index in slices]
        monkeypatch.setattr(jax, "devices", lambda: devices)

    return attach


@pytest.mark.parametrize(
    ("kind", "capability", "priced_as", "link"),
    [
        ("NVIDIA RTX A1000", "8.6", "a10g", 32),
        ("NVIDIA L40", "8.9", "l40s", 32),
        ("NVIDIA GH200 480GB", "9.0", "h100", 450),
        ("NVIDIA A100 80GB PCIe", "8.0", "a100 on PCIe", 32),
        ("NVIDIA A100-PCIE-40GB", "8.0", "a100-40 on PCIe", 32),
        ("NVIDIA H200 NVL", "9.0", "h200 on PCIe", 64),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "9.0", "h100", 450),
    ],
)
def test_a_card_with_no_file_says_what_it_is_priced_as(kind, capability, priced_as, link, attach):
    attach(kind, capability=capability)
    hardware = resolve_cluster(ClusterTable()).hardware
    assert (hardware.name, hardware.link_gb_per_second) == (f"{kind}, priced as {priced_as}", link)
    assert "half_tflops" in hardware.unchecked


@pytest.mark.parametrize(
    ("device", "kind"), [("h100", "NVIDIA H100 PCIe"), ("a100", "NVIDIA A100 80GB PCIe"), ("b200", "NVIDIA GB200")]
)
def test_a_config_that_ran_on_a_like_card_still_does_with_a_note(device, kind, attach):
    attach(kind)
    cluster, [note] = attached_cluster(ClusterTable(device=device))
    assert cluster.hardware.name == device and f"{kind} is priced as {device}" in note


def test_a_config_for_another_card_is_refused(attach):
    attach("NVIDIA L40S")
    with pytest.raises(spmdplan.InputError, match="'l4' is not attached"):
        attached_devices(ClusterTable(device="l4"))


def test_a_plan_that_was_saved_under_a_cards_earlier_name_still_runs(attach):
    spmdplan.plan(config(cluster={"device": "h100"})).save("plan.json")
    attach("NVIDIA H100 PCIe")
    job = job_of(load(config(cluster={"device": "auto"})), saved=SavedPlan.read("plan.json"))
    assert job.plan.to_dict()["cluster"]["device"] == "h100-pcie"


@pytest.mark.parametrize(
    ("slices", "given", "planned", "is_noted"),
    [
        ((64, 64), None, 64, True),
        ((64, 64), 128, 64, True),
        ((64, 64), 64, 64, False),
        ((64, 64), 32, 32, False),
        ((32, 64, 32), None, 32, True),
        ((128,), None, 256, False),
    ],
)
def test_training_plans_for_no_larger_slices_than_are_attached(slices, given, planned, is_noted, attach):
    attach("TPU v5 lite", slices)
    cluster, notes = attached_cluster(ClusterTable(device="tpu-v5e", devices=128, devices_per_node=given))
    assert (cluster.hardware.devices_per_node, cluster.devices, bool(notes)) == (planned, 128, is_noted)


@pytest.mark.parametrize(
    ("listing", "limits", "gib"),
    [
        ("0::/job/step\n", {"job/memory.max": 2**30, "job/step/memory.max": "max"}, 1),
        ("3:cpuset:/\n4:memory:/docker/unseen\n", {"memory/memory.limit_in_bytes": 2**31}, 2),
        ("0::/\n", {}, 64),
    ],
)
def test_the_hosts_memory_is_within_the_limit_of_any_control_group_above(listing, limits, gib, tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "machine_bytes", lambda: 64 * 2**30)
    for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{k}": v for k, v in limits.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert host_memory.allowed_bytes(tmp_path) == gib * 2**30


def test_a_device_gets_its_share_of_the_hosts_memory_unless_the_user_says_otherwise(attach, monkeypatch):
    attach("NVIDIA H100 80GB HBM3", (4,))
    monkeypatch.setattr("spmdplan.config.cluster.allowed_bytes", lambda: 400 * 2**30)
    tables = [{}, {"device": "h100", "devices": 4}, {"host_memory_gib": 300}]
    tables += [{"device": hardware_file("h100", host_memory_gib=20)}]
    assert [attached_cluster(ClusterTable(**own))[0].hardware.host_memory_gib for own in tables] == [100, 100, 300, 20]


def test_training_refuses_a_plan_for_one_slice_on_two(attach, capsys):
    tables = config(cluster={"device": "tpu-v5e", "devices": 8})
    spmdplan.plan(tables).save("plan.json")
    attach("TPU v5 lite", (4, 4))
    with pytest.raises(spmdplan.InputError, match="devices_per_node = 8, not 4"):
        spmdplan.train(tables, plan="plan.json")
    assert "cluster.devices_per_node = 4" in capsys.readouterr().out


def test_planning_for_named_devices_asks_for_no_backend(monkeypatch):
    monkeypatch.delattr(jax, "devices")
    plan = spmdplan.plan(config(cluster={"device": "tpu-v5e", "devices": 4}), compare=["l4:1"])
    assert plan.to_dict()["comparison"][0]["fits"]
