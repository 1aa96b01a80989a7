"""Models as people write them, planned with no `stages`, beside their twins that are staged by hand.

python benchmarks/own_models.py                               # plans at real size, for H100s
python benchmarks/own_models.py --audit --device tpu-v5p      # also compiles; needs the tpu extra
python benchmarks/own_models.py --verify --only vit-2b        # checks the gradients of tiny versions instead
"""

import argparse
import time
from collections.abc import Callable, Iterable
from functools import partial

import harness
import optax
from written_models import MODELS, Model

import spmdplan
from spmdplan.errors import SpmdplanError
from spmdplan.layout.strategy import Strategy
from spmdplan.report.plan import layout_text

OPTIMIZER = optax.adamw(1e-4)
VERIFIED = {"fsdp": 2, "tp": 2, "pp": 2}
VERIFIED_DEVICES = 8
PLAN_COLUMNS = ("parameters", "stacks found", "planning s (ran)", "layout", "fits", "twin fits", "step / twin's")
AUDIT_COLUMNS = ("planned / compiled peak", "compiler")


def _written(model: Model, device: str, devices: int, **pins: int) -> spmdplan.Job:
    cluster = {"device": device, "devices": devices}
    return spmdplan.parallelize(model.init, model.loss, OPTIMIZER, model.batch, cluster, **pins)


def _twin(model: Model, device: str, devices: int, **pins: int) -> spmdplan.Job:
    cluster, stages = {"device": device, "devices": devices}, model.stages
    return spmdplan.parallelize(model.twin_init, stages.loss, OPTIMIZER, model.batch, cluster, stages, **pins)


def _or_refusal(cells: Callable[[], Iterable[str]]) -> list[str]:
    """One model's refusal does not end the table."""
    try:
        return list(cells())
    except SpmdplanError as error:
        return [f"refused: {str(error).splitlines()[0]}"]


def _stacks_found(job: spmdplan.Job) -> str:
    stacks = job.plan.to_dict().get("stacks", ())
    return " + ".join(str(stack["layers"]) for stack in stacks if stack["found"]) or "none"


def _audit_cells(job: spmdplan.Job) -> tuple[str, str]:
    audit = job.audit().to_dict()
    return f"{audit['memory_bytes']['planned'] / audit['memory_bytes']['compiled']:.2f}", audit["compiler"]


def _plan_cells(model: Model, device: str, with_audit: bool) -> list[str]:
    start = time.perf_counter()
    job = _written(model, device, model.devices)
    seconds = time.perf_counter() - start
    plan, twin = job.plan.to_dict(), _twin(model, device, model.devices).plan.to_dict()
    assert plan["parameters"] == twin["parameters"]
    return [
        f"{plan['parameters'] / 1e9:.1f}B",
        _stacks_found(job),
        f"{seconds:.1f}",
        layout_text(Strategy.of(**plan["layout"])),
        *("yes" if each["fits"] else "no" for each in (plan, twin)),
        f"{plan['step_seconds'] / twin['step_seconds']:.2f}",
        *(_or_refusal(partial(_audit_cells, job)) if with_audit else ()),
    ]


def _verify_cells(model: Model) -> tuple[str, str, str, str]:
    """In two microbatches, or in one where two would change the draws of dropout."""
    for microbatches in (2, 1):
        job = _written(model, "cpu", VERIFIED_DEVICES, microbatches=microbatches, **VERIFIED)
        if not (result := job.verify().to_dict())["caveat"]:
            break
    error = "not finite" if result["worst_gradient_error"] is None else f"{result['worst_gradient_error']:.1e}"
    return _stacks_found(job), layout_text(Strategy.of(**result["layout"])), error, "yes" if result["ok"] else "no"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="h100", help="the hardware to plan and compile for")
    parser.add_argument("--only", action="extend", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--audit", action="store_true", help="compare each planned peak with the compiler's")
    mode.add_argument("--verify", action="store_true", help="compare the tiny models' gradients with one device's")
    arguments = parser.parse_args()

    harness.heading("jax", "flax")
    if arguments.verify:
        spmdplan.simulate(VERIFIED_DEVICES)
        print(f"tiny models on {VERIFIED_DEVICES} simulated devices:", *(f"{k}={v}" for k, v in VERIFIED.items()))
        harness.table("model", "stacks found", "layout", "worst gradient error", "passes")
        size, cells = "tiny", _verify_cells
    else:
        print(f"planned for {arguments.device}; fits and step times are predicted")
        harness.table("model", *PLAN_COLUMNS, *(AUDIT_COLUMNS if arguments.audit else ()))
        size, cells = "real", partial(_plan_cells, device=arguments.device, with_audit=arguments.audit)
    for name in arguments.only or MODELS:
        harness.row(name, *_or_refusal(partial(cells, MODELS[name](size))))


if __name__ == "__main__":
    main()
