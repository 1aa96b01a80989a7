import nbformat
import pytest
from nbclient import NotebookClient

from support.tiny import ROOT

pytestmark = pytest.mark.slow


def executed(*sources):
    """The outputs of each cell, from a new kernel that listens on no port."""
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = NotebookClient(notebook, timeout=600)
    client.create_kernel_manager().transport = "ipc"
    return [cell.outputs for cell in client.execute().cells]


def pictures(outputs):
    return "".join(output.get("data", {}).get("text/html", "") for cell in outputs for output in cell)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("1-plan-llama-70b", ["Plan for llama-3.1-70b"]),
        ("2-train-gpt-in-parallel", ["The pipeline", "step 60/60", "Run in "]),
        ("3-parallelize-your-model", ["8 layers that are alike", "blocks.{0..7}.qkv.kernel", "compiler: ok"]),
    ],
)
def test_a_notebook_runs_and_its_cells_can_be_run_twice(name, shown):
    cells = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4).cells
    sources = [cell.source for cell in cells if cell.cell_type == "code"]
    repeats = 1 if "plan-llama" in name else 2  # planning keeps no state
    outputs = executed(*(source for source in sources for _ in range(repeats)))
    assert [words for words in shown if words not in pictures(outputs)] == []


def test_simulate_called_too_late_says_to_restart_the_kernel():
    late = "try:\n    spmdplan.simulate(4)\nexcept ValueError as error:\n    print(error)"
    assert "restart the kernel" in executed("import jax, spmdplan; jax.devices()", late)[1][0].text
