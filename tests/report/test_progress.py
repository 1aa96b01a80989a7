import sys

import pytest

from spmdplan.report.progress import progress
from spmdplan.report.units import printable


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_loss_pace_and_time_left_and_draws_only_on_a_terminal(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    with progress(0, 10, 1000) as show:
        show({"step": 1, "loss": 2.5, "step_seconds": 0.5})
    printed = capsys.readouterr().out
    assert "loss 2.5000  2,000 tokens/s in all  4.50 s left" in printed
    assert ("\x1b[" in printed) == terminal


@pytest.mark.parametrize("terminal", [False, True])
def test_every_evaluation_is_printed_however_quick_the_steps(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    with progress(0, 10, 1000) as show:
        for step, more in enumerate([{}, {"eval_loss": 2.25}, {"eval_loss": None}, {}], 1):
            show({"step": step, "loss": 2.5, "step_seconds": 0.5} | more)
    printed = capsys.readouterr().out
    assert "step 2/10  loss 2.5000  eval loss 2.2500" in printed and "eval loss not finite" in printed


def test_a_name_cannot_drive_the_terminal():
    assert printable("é\x1b[2J\r[red]\n") == "é\\x1b[2J\\r[red]\n"
