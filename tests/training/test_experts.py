import numpy as np
import pytest

import spmdplan
from support.runs import curve
from support.tiny import PLAIN, config

MODEL = {"family": "deepseek", "layers": 2, "hidden": 32, "heads": 4, "vocab": 256}
MODEL |= {"experts": 6, "experts_per_token": 2, "expert_ffn": 12, "balance_loss": 0.5}


def trained(out, steps, model=MODEL, **pins):
    tables = config(train={"steps": steps, "out": out}, optimizer={"decay": "constant"}, data={"eval_fraction": 1e-4})
    cluster = {"device": "cpu", "devices": int(np.prod([1, *pins.values()]))}
    return spmdplan.train(tables | {"model": model, "cluster": cluster, "parallel": PLAIN | pins})


@pytest.mark.slow
def test_a_run_shows_its_balance_keeps_it_out_of_the_loss_and_resumes_on_another_ep():
    whole = trained("whole", 4)
    trained("resumed", 2, ep=4)
    held_out = spmdplan.evaluate("resumed").loss
    resumed = trained("resumed", 4, ep=2, tp=2)
    for key in ("loss", "grad_norm", "balance_loss", "expert_load"):
        np.testing.assert_allclose(curve(resumed, key), curve(whole, key), rtol=1e-5)
    biases = [run.params().layers.mlp.experts.bias.get_value() for run in (whole, resumed)]
    assert np.abs(biases[0]).max() > 1e-3
    np.testing.assert_allclose(*biases, atol=1e-8)

    first = whole.metrics[0]
    assert 2 <= first["balance_loss"] < 2.2 and 1 < first["expert_load"] < 3
    assert held_out == pytest.approx(np.log(256), abs=0.2)  # the side loss would add 1
    unbalanced = trained("unbalanced", 1, MODEL | {"balance_loss": 0})
    assert unbalanced.metrics[0]["loss"] == pytest.approx(first["loss"], rel=1e-6)
    assert unbalanced.metrics[0]["grad_norm"] != pytest.approx(first["grad_norm"], rel=1e-5)
    assert not np.asarray(unbalanced.params().layers.mlp.experts.bias.get_value()).any()
