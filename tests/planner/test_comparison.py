import json
import re
from pathlib import Path

import pytest

import spmdplan
from spmdplan.config.cluster import resolve_cluster
from spmdplan.config.kinds import kinds_of
from spmdplan.config.load import load
from spmdplan.config.question import Question
from spmdplan.config.schema import ClusterTable, read_table
from spmdplan.report import accuracy
from support.tiny import ROOT, config, hardware_file

TABLES = config(cluster={"device": "h100", "devices": 2}, parallel={"cp": 1, "pp": 1, "remat": "none"})
SHARED = ("layout", "fits", "step_seconds", "mfu", "memory_bytes", "budget")


def asked(compare):
    return read_table("plan", Question, {"compare": compare}).compare


def prices(compare, **table):
    table = ClusterTable(**{"device": "h100", "devices": 8} | table)
    return {kind.hardware.name: kind.price_per_hour for kind in kinds_of(table, resolve_cluster(table), asked(compare))}


def our_h200(file, memory_gib):
    text = Path(hardware_file("h200", memory_gib=memory_gib)).read_text()
    Path(file).write_text(text.replace('name = "h200"', 'name = "ours"'))


@pytest.fixture(scope="module")
def compared():
    overrides = {"cluster.memory_gib": 60, "cluster.price_per_hour": 2.5, "cluster.price_per_hour.L4": 0.5}
    return spmdplan.plan(TABLES, overrides, tokens="1B", compare="2,tpu-v7:8,cpu:2,l4:2,H100:4,h100:2")


def test_a_row_of_another_kind_is_what_a_plan_for_that_cluster_gives(compared):
    rows = {(row["device"], row["devices"]): row for row in compared.to_dict()["comparison"]}
    assert list(rows) == [("h100", 2), ("h100", 4), ("tpu-v7", 8), ("cpu", 2), ("l4", 2)]
    for device, devices in [("tpu-v7", 8), ("cpu", 2)]:  # other kernels, and another precision
        direct = spmdplan.plan(TABLES, {"cluster.device": device, "cluster.devices": devices}, tokens="1B").to_dict()
        assert [rows[device, devices][key] for key in SHARED] == [direct[key] for key in SHARED]
    assert [rows["h100", 2][key] for key in SHARED] == [compared.to_dict()[key] for key in SHARED]
    assert "cluster.memory_gib: only for h100, and not for tpu-v7, cpu, l4" in str(compared)


def test_a_cost_is_the_device_hours_at_that_kinds_price_and_carries_the_range(compared):
    rows = {row["device"]: row for row in json.loads(json.dumps(compared.to_dict()))["comparison"]}
    for device, price in {"h100": 2.5, "l4": 0.5}.items():
        budget, memory = rows[device]["budget"], rows[device]["memory_bytes"]
        assert budget["cost"] == pytest.approx(budget["days"] * 24 * rows[device]["devices"] * price)
        assert budget["cost_range"] == pytest.approx([0.811 * budget["cost"], 1.189 * budget["cost"]])
        assert budget["days_range"] == pytest.approx([0.811 * budget["days"], 1.189 * budget["days"]])
        assert rows[device]["spare_bytes"] == memory["capacity"] - memory["reserve"] - memory["peak"]
    assert rows["tpu-v7"]["budget"]["cost"] is None


def test_the_table_and_the_picture_say_what_is_unchecked_unmeasured_and_unpriced(compared):
    page = compared._repr_html_()
    for text in (str(compared), page):
        assert "2 x l4*" in text and "x h100*" not in text and "* Unchecked figures of l4: matmul_efficiency" in text
        assert "not measured on tpu-v7, cpu, l4" in text and "has no price for tpu-v7, cpu" in text
    [picture] = re.findall(r"<svg[^>]*cost and memory to spare.*?</svg>", page)
    assert picture.count("no price given") == 2 and picture.count("<title>peak") == 5


def test_the_manual_and_the_code_give_one_error():
    page = (ROOT / "docs/accuracy.md").read_text(encoding="utf-8")
    [row] = [line for line in page.splitlines() if line.startswith("| all |")]
    assert row.split("|")[-2].strip() == f"{accuracy.ERROR:.1%}"
    assert f"{accuracy.RUNS} tuned runs, on {', '.join(accuracy.SCORED_ON)}" in " ".join(page.split())


def test_a_price_reaches_only_the_kind_that_it_is_for():
    assert prices("8,h200:8", price_per_hour=2) == {"h100": 2, "h200": None}
    assert prices("8,tpu-v5p:8", price_per_hour={"v5p": "0"}) == {"h100": None, "tpu-v5p": 0}
    Path(hardware_file("h200", memory_gib=100)).rename("h200.toml")
    our_h200("mine.toml", 100)
    found = prices(["h200.toml:8", "./mine.toml:8"], price_per_hour={"h200": 3, "mine": 1})
    assert found == {"h200 (h200.toml)": None, "ours": 1}


def test_two_files_of_one_name_are_two_kinds():
    our_h200("a.toml", 10)
    our_h200("b.toml", 20)
    assert prices("a.toml:8,b.toml:8,a.toml:16", price_per_hour={"b": 2}) == {"ours": None, "b.toml": 2}


def test_a_files_plain_price_stays_its_devices_when_another_kinds_is_set():
    tables = config(cluster={"device": "h100", "price_per_hour": 2.5})
    assert load(tables, {"cluster.price_per_hour.h200": 3}).cluster.price_per_hour == {"h100": 2.5, "h200": 3}


def test_a_misspelt_price_is_pointed_out():
    text = str(spmdplan.plan(TABLES, {"cluster.price_per_hour.h1000": 3}))
    assert "did you mean h100?" in text and "has no price for h100" in text


@pytest.mark.slow
def test_a_run_resumes_under_its_saved_plan_at_another_price():
    tables = config(model={"layers": 1}, train={"steps": 1}, cluster={"price_per_hour": 1})
    spmdplan.plan(tables).save("plan.json")
    spmdplan.train(tables, {"cluster.price_per_hour.h200": 3})
    run = spmdplan.train(tables, {"cluster.price_per_hour": 2, "train.steps": 2}, plan="plan.json")
    assert [line["step"] for line in run.metrics] == [1, 2] and not list(Path("runs").glob("*earlier*"))


def test_clusters_are_read_as_their_writer_meant():
    assert asked("64 1e3, h200:8 RTX 4090 : 2,my files/a.toml:4,") == (
        (None, 64), (None, 1000), ("h200", 8), ("RTX 4090", 2), ("my files/a.toml", 4)
    )  # fmt: skip


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"compare": "h200"}, "'h200' has no count; write h200:64, or give a deadline"),
        ({"compare": "64:h200"}, "such as 64 or h200:64"),
        ({"compare": "h200:0"}, "'h200:0' has a count that is too small"),
        ({"compare": [2.5]}, "is not a whole number"),
        ({"compare": "h2000:8"}, "plan.compare = 'h2000' is not known; did you mean h200"),
        ({"compare": "absent.toml:8"}, "plan.compare: cannot read absent.toml"),
        ({"deadline": 0}, "deadline = 0 is too small"),
        ({"deadline": "soon"}, "deadline = 'soon' is not a number"),
        ({"overrides": {"cluster.price_per_hour": -1}}, "price_per_hour = -1 is too small"),
        ({"overrides": {"cluster.price_per_hour.h200": "$3"}}, "has a price for h200 that is not a number"),
    ],
)
def test_a_bad_question_is_refused_with_what_would_work(question, message):
    with pytest.raises(spmdplan.InputError, match=message):
        spmdplan.plan(TABLES, **question)


def test_a_files_price_stays_with_its_device_when_another_is_set():
    tables = {"model": {"preset": "gpt2"}, "data": {"seq_len": 8}, "train": {"global_batch": 8}}
    tables |= {"cluster": {"device": "h100", "price_per_hour": 2.5}}
    assert load(tables, {"cluster.device": "h200"}).cluster.price_per_hour == {"h100": 2.5}
    assert load(tables, {"cluster.device": "h200", "cluster.price_per_hour": 3}).cluster.price_per_hour == 3
