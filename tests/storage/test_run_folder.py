import json
from pathlib import Path

import pytest

from spmdplan.storage.run_folder import Folder

LINES = [{"step": step, "loss": 1 / step} for step in (1, 2, 3, 4)]
ONE, TWO, THREE, FOUR = (json.dumps(line) + "\n" for line in LINES)


@pytest.mark.parametrize(
    "text",
    [
        ONE + TWO + THREE + FOUR[:9],
        ONE + TWO + THREE.rstrip(),
        ONE + "\n" + TWO + THREE + FOUR,
        "\ufeff" + (ONE + TWO + THREE).replace("\n", "\r\n"),
        ONE + TWO + THREE.replace("3,", '"3",') + FOUR,
        ONE + '\0\0\0\0\n# a note\n[2]\n"step"\n{"loss": 1}\n{"step": null}\n' + TWO + "[" * 5000 + "\n" + THREE,
    ],
    ids=["cut short", "no last newline", "blank line", "saved on Windows", "quoted step", "lines of no step"],
)
def test_a_resume_keeps_every_line_of_metrics_that_can_be_read(text):
    folder = Folder(Path())
    folder.metrics.write_bytes(text.encode())
    assert folder.lines()[:3] == LINES[:3]
    folder.begin(3, {}, "", None)
    assert folder.metrics.read_bytes() == (ONE + TWO + THREE).encode()
