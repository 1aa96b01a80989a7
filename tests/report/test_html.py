import pickle
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import spmdplan
from spmdplan.layout.schedule import Schedule
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.explain.survey import timeline
from spmdplan.planner.plan import report_of
from spmdplan.report.html.markup import tag
from spmdplan.report.html.mesh import mesh_picture
from spmdplan.report.html.run import run_html
from spmdplan.report.plan import layout_text
from support.tiny import config, pinned

HOSTILE = '</td><script>alert("x")</script>\x1b[2J\n$x$ & <img src=x onerror=1>'


def parsed(markup):
    return ElementTree.fromstring(re.sub("<style>.*?</style>", "", markup, flags=re.DOTALL))


def words(element):
    return " ".join(element.itertext())


@pytest.fixture(scope="module")
def plan():
    return spmdplan.plan(config(cluster={"devices": 8}, parallel={"tp": 2, "pp": 2, "cp": 1, "remat": "none"}))


def test_a_plan_draws_all_that_its_document_holds(plan):
    page, document = parsed(plan._repr_html_()), plan.to_dict()
    pictures = {svg.get("aria-label"): svg for svg in page.iter("svg")}
    assert list(pictures) == [
        "the mesh on its nodes",
        "memory by kind",
        "time by cause",
        "the pipeline's timeline",
        "candidates by time and memory",
    ]
    dots = list(pictures["candidates by time and memory"].iter("circle"))
    assert len({words(dot) for dot in dots}) == document["candidates"]
    # The chosen one is drawn last, and below all but the runners-up that are a little faster and hold more memory.
    faster = [other for other in document["alternatives"] if other["step_seconds"] < document["step_seconds"]]
    assert words(dots[-1]).startswith(layout_text(report_of(plan).strategy))
    assert len({words(dot) for dot in dots if float(dot.get("cy")) > float(dots[-1].get("cy"))}) == len(faster)
    for text in (*document["shardings"], *(c["why"] for c in document["collectives"]), document["bound"]):
        assert text in words(page)


def test_the_page_stands_alone_and_replaces_only_an_earlier_one(plan):
    for _ in range(2):
        pickle.loads(pickle.dumps(plan)).save_html("pages/plan.html")
    page = Path("pages/plan.html").read_text(encoding="utf-8")
    assert plan._repr_html_() in page
    assert not re.search(r"<script|href=|src=|url\(|https?:", page)
    Path("mine.html").write_text("<p>mine</p>")
    with pytest.raises(spmdplan.InputError, match="is not a page that spmdplan wrote"):
        plan.save_html("mine.html")
    assert Path("mine.html").read_text() == "<p>mine</p>"


def test_a_users_names_stay_text_in_pictures_and_in_the_terminal():
    def loss(params, x, key):
        return jnp.tanh(x @ params[HOSTILE]).mean()

    x = np.ones((4, 4), "f4")
    job = spmdplan.parallelize(lambda key: {HOSTILE: jnp.eye(4)}, loss, optax.sgd(1), x, **pinned(fsdp=2))
    shown = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert shown in words(page := parsed(job.plan._repr_html_()))
    assert not [element for element in page.iter() if element.tag in ("script", "img")]
    assert all(shown in str(own) and "\x1b" not in str(own) for own in (job.plan, job.verify()))
    audit = parsed(job.audit()._repr_html_())
    assert {"planned", "compiled"} == {title.text for title in audit.iter("title")}


def test_only_markup_goes_unescaped_even_if_a_value_calls_itself_html():
    class Boastful(str):
        def __html__(self):
            return self

    name = Boastful("<i>'\"&\x1b")
    escaped = "&lt;i&gt;&#x27;&quot;&amp;\\x1b"
    assert tag("p", name, tag("b"), title=name) == f'<p title="{escaped}">{escaped}<b></b></p>'
    assert tag("b") + "<i>" == "<b></b>&lt;i&gt;"


@pytest.mark.parametrize("in_node", [1, 6, 8, 8960])
def test_the_mesh_stays_small_at_16384_devices_and_shows_a_neighbour_on_each_axis(plan, in_node):
    layout = {"pp": 16, "dp": 32, "fsdp": 2, "cp": 2, "tp": 8}
    report = report_of(plan)
    cluster = replace(report.cluster, devices=16384, devices_per_node=in_node)
    picture = parsed(mesh_picture(replace(report, strategy=Strategy.of(**layout), cluster=cluster)))
    assert len(list(picture.iter("rect"))) <= 5 * 8 * 6
    lit = [(own.get("y"), own.text) for own in picture.iter("text") if own.get("class") == "dark"]
    assert len({y for y, index in lit if index == "1"}) == len(layout)


@pytest.mark.parametrize(("name", "platform", "noun"), [("mine", "tpu", "slice"), ("tpu-like", "gpu", "node")])
def test_devices_are_grouped_in_slices_on_a_tpu_whatever_its_file_calls_it(plan, name, platform, noun):
    report = report_of(plan)
    cluster = replace(report.cluster, device=name, platform=platform)
    assert f"{noun} 0" in mesh_picture(replace(report, cluster=cluster))


@given(st.integers(2, 9), st.integers(1, 3), st.integers(1, 30), st.booleans())
def test_a_timeline_has_no_overlaps_and_all_of_each_stages_work(stages, chunks, rounds, gpipe):
    schedule = Schedule(stages, chunks, rounds * stages, gpipe)
    drawn = timeline(schedule)
    assert drawn.length == 3 * schedule.ticks_each_way
    for stage in drawn.stages:
        spans = sorted(stage, key=lambda span: span.start)
        edges = [edge for span in spans for edge in (span.start, span.end)]
        assert edges == sorted(edges)
        assert 3 * schedule.units <= sum(span.end - span.start for span in spans) <= drawn.length


@pytest.mark.parametrize("steps", [1, 2, 50_000])
def test_a_runs_curves_keep_a_spike_at_any_length_and_skip_what_is_not_finite(plan, steps):
    lines = [{"step": n, "loss": 2.0, "tokens": 100 * n, "step_seconds": 0.5} for n in range(1, steps + 1)]
    lines[steps // 3]["loss"], lines[-1]["loss"] = 9.0, None if steps > 1 else 2.0
    page = parsed(markup := run_html(lines, report_of(plan).strategy, "runs/<a>"))
    assert "200 tokens/s" in words(page)
    assert len(markup) < 30_000
    heights = {point.split(",")[1] for point in next(page.iter("polyline")).get("points").split()}
    assert len(heights) == (2 if steps > 2 else 1)


def test_the_held_out_loss_is_drawn_on_the_scale_of_the_training_loss(plan):
    lines = [{"step": n, "loss": 2.0, "tokens": 100 * n, "step_seconds": 0.5} for n in range(1, 7)]
    lines[1]["eval_loss"], lines[3]["eval_loss"], lines[5]["eval_loss"] = 2.0, None, 3.0
    page = parsed(run_html(lines, report_of(plan).strategy, "runs/a"))
    assert "3.0000 held out at step 6" in words(page)
    trained = float(next(page.iter("polyline")).get("points").rpartition(",")[2])
    level, higher = (float(dot.get("cy")) for dot in page.iter("circle"))
    assert 0 < higher < level == pytest.approx(trained, abs=0.1)
