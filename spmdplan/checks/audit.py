"""Holds a plan's memory, collectives and time against the compiler's. No weights are allocated."""

import os
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from jax.sharding import Mesh

from spmdplan.checks.hlo import collectives_in
from spmdplan.checks.replay import replay
from spmdplan.checks.targets import Target
from spmdplan.data.given_paths import local_path
from spmdplan.errors import DoesNotFitError, InputError
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.layout import Layout
from spmdplan.layout.mesh import build_mesh
from spmdplan.model.objective import Objective
from spmdplan.ops.stock_attention import STOCK_CUDNN
from spmdplan.report.audit import audit_text
from spmdplan.report.audit_report import AuditReport, Bytes, CompiledCollective, TrafficGroup
from spmdplan.report.html.audit import audit_html
from spmdplan.report.plan_report import PlannedCollective, PlanReport
from spmdplan.runtime.program import Program

# Traffic of one kind, axis and dtype is unplanned if it passes its plan by all three of these.
_OWN_SHARE, _TOTAL_SHARE, _LEAST_BYTES = 0.1, 0.01, 4096
_RING_SHARE = 1.5  # a ring passes each piece once, and up to half as many again where it runs both ways
_DISABLED_PASSES = "xla_disable_hlo_passes"
_HLO_START = b"HloModule "
_REDUCTIONS = ("all-reduce", "reduce-scatter")

Collective = PlannedCollective | CompiledCollective


@dataclass(frozen=True, repr=False)
class Audit:
    """`to_dict()` is what `spmdplan audit --json` prints. An audit is true if the check passed."""

    _report: AuditReport
    _program_text: str = field(compare=False)

    @property
    def ok(self) -> bool:
        return self._report.ok

    def to_dict(self) -> dict[str, Any]:
        return self._report.to_dict()

    def save_hlo(self, path: str | os.PathLike[str]) -> None:
        """Writes the compiled program's text. It replaces an earlier program's, and no other file."""
        target = hlo_destination(path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(self._program_text, encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}") from None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return audit_text(self._report)

    def _repr_html_(self) -> str:
        return str(audit_html(self._report))


def hlo_destination(path: str | os.PathLike[str]) -> Path:
    """Refuses a path that holds anything but an earlier program's text."""
    target = local_path(path)
    try:
        if target.is_file() or target.is_dir():
            with target.open("rb") as file:
                if file.read(len(_HLO_START)) not in (b"", _HLO_START):
                    raise InputError(f"{target} exists and is not a compiled program's text; give another name")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}") from None
    return target


class Compilation(NamedTuple):
    executable: Any
    collectives: list[CompiledCollective]
    rematerializations: list[str]


def compile_and_read(lowered: Any, mesh: Mesh, disabled_passes: str = "") -> Compilation:
    """Back ends rewrite collectives past recognition, so they are read from the module as the partitioner left it."""
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "xla_dump_to": folder,
            "xla_dump_hlo_pass_re": "spmd-partition",
            "xla_dump_emitter_re": "none",
            # The random name is no pass. It keeps any cache from answering for the compiler.
            _DISABLED_PASSES: ",".join(filter(None, (disabled_passes, uuid.uuid4().hex))),
        }
        log = Path(folder, "log")
        with _standard_error_to(log):
            executable = lowered.compile(options)
        warnings = [line for line in log.read_text(errors="replace").splitlines() if "full remat" in line.lower()]
        modules = sorted(Path(folder).glob("*.after_*spmd-partitioning.before_*.txt"))
        assert modules or mesh.size == 1, "the compiler wrote no partitioned module"
        found = collectives_in(modules[-1].read_text(), mesh.shape) if modules else []
    return Compilation(executable, found, warnings)


def traffic(collectives: Iterable[Collective]) -> Counter[TrafficGroup]:
    """Bytes a step by kind, axis and dtype. One over several axes counts for each, as it would if run axis by axis."""
    totals: Counter[TrafficGroup] = Counter()
    for collective in collectives:
        for group in _groups(collective):
            totals[group] += collective.step_bytes
    return totals


def over_plan(planned: Counter[TrafficGroup], compiled: Counter[TrafficGroup]) -> set[TrafficGroup]:
    """The groups that send much more than was planned.

    The TPU's partitioner runs a large gather or scatter as a ring of permutes, woven into its matmul. So permutes may
    take the place of any planned gather or reduction that the compiled step lacks.
    """
    allowed = planned.copy()
    for (kind, axis, dtype), missing in (planned - compiled).items():
        if kind in ("reduction", "all-gather"):
            allowed[TrafficGroup("collective-permute", axis, dtype)] += int(_RING_SHARE * missing)
    large = max(_TOTAL_SHARE * planned.total(), _LEAST_BYTES)
    return {key for key, size in compiled.items() if size - allowed[key] > max(_OWN_SHARE * allowed[key], large)}


def audit_plan(objective: Objective, layout: Layout, plan: PlanReport, cluster: Cluster, target: Target) -> Audit:
    stand_ins = list(target.stand_ins)
    mesh = build_mesh(layout.strategy, target.devices, layout.mesh_order)
    if target.devices[0].platform != cluster.hardware.platform:
        layout = replace(layout, compiler_options={})
    lacks_cudnn = "cudnn" in layout.attention_kernels and not target.has_cudnn
    # Where the CPU's compiler stands in, a model's own call of cuDNN has no blockwise kernel to fall back on.
    lacks_cudnn |= STOCK_CUDNN in layout.attention_kernels and not (target.has_cudnn and target.compiler == "cuda")
    if lacks_cudnn:
        stand_ins.append("a kernel with the same buffers for cuDNN attention, which compiles only on a GPU")
    if plan.memory.host and target.compiler == "cpu":
        stand_ins.append("the plan's figure for the host's memory, which the CPU's compiler counts as the device's")
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") in ("2", "3"):
        stand_ins.append("nothing for the check on rematerializations: TF_CPP_MIN_LOG_LEVEL hides XLA's warnings")
    program = Program(objective, layout, mesh, attention="stand_in" if lacks_cudnn else None)
    try:
        compilation = compile_and_read(program.lowered(), mesh, program.options.get(_DISABLED_PASSES, ""))
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise DoesNotFitError(f"the compiler finds that the step does not fit: {str(error).splitlines()[0]}") from None

    planned, compiled = traffic(plan.collectives), traffic(compilation.collectives)
    over = over_plan(planned, compiled)
    collectives = sorted(compilation.collectives, key=lambda collective: -collective.step_bytes)
    text = compilation.executable.as_text()
    peak, host = _memory_bytes(compilation.executable, target, plan.memory.host)
    report = AuditReport(
        compiler=target.compiler,
        stand_ins=tuple(stand_ins),
        strategy=plan.strategy,
        peak=Bytes(plan.memory.peak, peak),
        host=Bytes(plan.memory.host, host),
        capacity_bytes=plan.memory.capacity,
        all_traffic=Bytes(_step_bytes(plan.collectives), _step_bytes(collectives)),
        traffic={group: Bytes(planned[group], compiled[group]) for group, _ in (planned | compiled).most_common()},
        collectives=tuple(collectives),
        unplanned=tuple(collective for collective in collectives if over.intersection(_groups(collective))),
        rematerializations=tuple(compilation.rematerializations),
        compiler_options=program.options,
        dropped_options=tuple(program.dropped_options),
        planned_seconds=plan.step_seconds,
        replay=None if target.compiler == "cpu" else replay(text, cluster, mesh.shape),
    )
    return Audit(report, text)


def _memory_bytes(executable: Any, target: Target, planned_host: int) -> tuple[int, int]:
    """The device's peak, and what it keeps in the host's memory."""
    memory = executable.memory_analysis()
    if target.compiler == "cpu":  # whose own figure for the peak counts only the arguments
        return memory.argument_size_in_bytes + memory.temp_size_in_bytes - planned_host, planned_host
    results = memory.host_output_size_in_bytes - memory.host_alias_size_in_bytes
    # The GPU's figure for the peak counts the arguments that lie on the host.
    peak = memory.peak_memory_in_bytes - (memory.host_argument_size_in_bytes if target.compiler == "cuda" else 0)
    return peak, memory.host_argument_size_in_bytes + memory.host_temp_size_in_bytes + results


def _groups(collective: Collective) -> list[TrafficGroup]:
    """The partitioner writes a reduce-scatter as an all-reduce and a slice, so the two are one kind."""
    kind = "reduction" if collective.kind in _REDUCTIONS else collective.kind
    return [TrafficGroup(kind, axis, collective.dtype) for axis in collective.axes]


def _step_bytes(collectives: Iterable[Collective]) -> int:
    return sum(collective.step_bytes for collective in collectives)


@contextmanager
def _standard_error_to(path: Path) -> Iterator[None]:
    """XLA reports an involuntary rematerialization nowhere but on descriptor 2."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with path.open("wb") as file:
            os.dup2(file.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
