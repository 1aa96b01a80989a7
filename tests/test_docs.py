"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import optax
import pytest

import spmdplan
from spmdplan import nn
from support.theirs import from_the_hub
from support.tiny import ROOT, pinned

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(name, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.every_jax
def test_the_readmes_ten_lines_shard_a_model_with_no_annotations():
    [example] = blocks("README.md", "python")
    printed = output_of("-c", example)
    assert len(example.splitlines()) <= 10
    assert re.search(r"layers.0.kernel +\[axis\d[^,]*, axis\d/tp", printed)
    assert re.search(r"layers.2.kernel +\[axis\d/tp", printed)
    assert "ok: worst gradient error" in printed


@pytest.mark.slow
def test_the_readmes_commands_run_and_the_plan_is_what_it_shows():
    lines = "".join(blocks("README.md", "sh")).replace("\\\n", " ").splitlines()
    printed = {}
    for words in (shlex.split(line, comments=True) for line in lines if line.startswith("spmdplan")):
        printed[words[1]] = output_of("-m", *words, *["--set", "train.steps=2"] * (words[1] == "train"))
    assert printed["plan"].startswith(*blocks("README.md", "text"))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["your-model", "python"])
def test_a_pages_python_runs(page):
    output_of("-m", "spmdplan", "init")
    assert "step 2/2" in output_of("-c", "\n".join(blocks(f"docs/{page}.md", "python")))


@pytest.mark.slow
@pytest.mark.usefixtures("usual_compiler")
def test_the_fine_tuning_recipe_teaches_a_chat_model_that_then_answers_and_stops_in_transformers_and_peft():
    from_the_hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(ROOT / "configs", "configs")
    [commands], [example], [answer] = (blocks("docs/fine-tuning.md", language) for language in ("sh", "python", "text"))
    printed = [output_of("-m", *shlex.split(line)) for line in commands.splitlines()]
    assert "[[Ahoy! The capital of France be Paris. Arr!<|im_end|>]]" in printed[0]
    assert printed[1] == answer.replace("<|im_end|>", "")
    assert output_of("-c", example) == 2 * answer


@pytest.mark.slow
def test_the_example_of_experts_is_verified():
    exec(*blocks("docs/experts.md", "python"), {})


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_the_fused_operation_in_the_architecture_is_planned_and_run_exactly(sequence_parallel):
    example = {}
    exec(*blocks("docs/architecture.md", "python"), example)

    def init(key):
        scope = nn.Scope(key)
        up, down = scope.normal("up", 0.3, embed=32, mlp=45), scope.normal("down", 0.3, mlp=45, embed=32)
        return {"norm": nn.RMSNorm(scope, 32, 1e-5), "up": up, "down": down}

    def loss(params, x, key):
        [hidden] = nn.project(params["norm"](x), params["up"])
        return (example["gated_down"](hidden, params["down"]) ** 2).mean()

    batch = np.random.default_rng(0).normal(size=(8, 32, 32)).astype("f4")
    pins = pinned(dp=2, tp=2, microbatches=2, sequence_parallel=sequence_parallel)
    job = spmdplan.parallelize(init, loss, optax.sgd(0.1), batch, **pins)
    assert job.plan.to_dict()["rules"]["mlp"] == ["tp"]
    result = job.verify()
    assert result.to_dict()["caveat"] is None
    assert result.worst_gradient_error < 1e-5
    assert job.audit().ok


def test_the_example_of_stages_gives_one_devices_gradients_in_a_pipeline():
    example = {}
    exec(next(block for block in blocks("docs/your-model.md", "python") if "Stages(" in block), example)
    assert example["job"].plan.to_dict()["layout"]["pp"] == 2
    assert example["job"].verify().ok


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
