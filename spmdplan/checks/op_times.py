"""How long one instruction of a compiled module takes, on the device or on its links."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from spmdplan.checks.hlo import KINDS, group_of
from spmdplan.checks.hlo_module import Array, Computation, Instruction, Module
from spmdplan.layout.axes import HOST, Axes
from spmdplan.layout.cluster import Cluster
from spmdplan.ops.attention_kernels.cudnn import CUDNN_BLOCK, STAND_IN, stand_in_flops
from spmdplan.ops.attention_kernels.plain import worked_pairs
from spmdplan.ops.attention_kernels.splash import splash_block, splash_call
from spmdplan.ops.attention_work import SCORE_MATMULS
from spmdplan.planner.cost import timing

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all", "partition-id"}
_MATMULS = {"dot", "convolution", "ragged-dot"}

Part = tuple[Instruction, Computation]


class Work(NamedTuple):
    seconds: float
    cause: str  # "matmul", "attention", "fill" or "other work"


class Transfer(NamedTuple):
    seconds: float
    kind: str
    axes: Axes
    dtype: str

    @property
    def lane(self) -> str:
        """Each way to the host is a link of its own."""
        return self.kind if HOST in self.axes else "devices"


class OpTimes:
    def __init__(self, module: Module, cluster: Cluster, mesh_shape: Mapping[str, int]) -> None:
        """`mesh_shape` has the mesh's axes, outermost first."""
        self._module, self._cluster, self._mesh_shape = module, cluster, mesh_shape
        self._links = timing.Links(cluster, mesh_shape, tuple(mesh_shape))

    def transfer(self, op: Instruction, where: Computation) -> Transfer | None:
        """None if the instruction sends nothing."""
        if op.is_on_host or any(where[name].is_on_host for name in op.operands):
            return self._host_transfer(op, where)
        for part, inside in self._module.parts(op, where):
            if (kind := part.opcode.removesuffix("-start")) not in KINDS:
                continue
            operands = part.operands[:1] if kind == "ragged-all-to-all" else part.operands  # the rest say where to
            given = [array for name in operands for array in inside[name].arrays]
            axes, members = group_of(part, self._mesh_shape)
            if not axes:
                return None
            if "calls=%all-reduce-scatter" in op.line:  # the TPU's fusion of an all-reduce and a slice
                kind = "reduce-scatter"
            size = sum(array.bytes for array in given) * (members if kind == "all-gather" else 1)
            seconds = self._links.seconds(kind.removeprefix("ragged-"), axes, size)
            return Transfer(seconds, kind, axes, max(given, key=lambda array: array.bytes).dtype)
        return None

    def _host_transfer(self, op: Instruction, where: Computation) -> Transfer | None:
        for part, inside in self._module.parts(op, where):
            opcode = part.opcode.removesuffix("-start")
            if opcode == "dynamic-update-slice":
                kind, [array] = "copy to host", inside[part.operands[1]].arrays
            elif opcode in ("dynamic-slice", "slice"):
                kind, array = (
                    "copy from host",
                    min((own for own in part.arrays if own.shape), key=lambda own: own.bytes),
                )
            elif opcode == "copy":
                kind, array = "copy from host" if where[op.operands[0]].is_on_host else "copy to host", part.arrays[0]
            else:
                continue
            return Transfer(timing.host_seconds(self._cluster, array.bytes), kind, (HOST,), array.dtype)
        return None

    def work(self, op: Instruction, where: Computation) -> Work:
        """The TPU's compiler estimates its own ops. Any other takes the longer of its arithmetic and memory traffic."""
        cluster, parts = self._cluster, list(self._module.parts(op, where))
        if (flops := _attention_flops(parts)) is not None:
            return Work(timing.attention_seconds(cluster, 2, flops), "attention")
        opcodes = {part.opcode for part, _ in parts} - FREE
        if opcodes & _MATMULS or any("__cublas" in part.line for part, _ in parts):
            cause = "matmul"
        else:
            cause = "fill" if opcodes <= {"fusion", "broadcast"} else "other work"
        if cluster.hardware.clock_ghz and (cycles := re.search(r'"estimated_cycles":"(\d+)"', op.line)):
            return Work(int(cycles[1]) / (cluster.hardware.clock_ghz * 1e9), cause)
        if op.opcode == "custom-call" and cause != "matmul" and "tpu_custom_call" not in op.line:
            return Work(0, cause)  # such as one that only allocates
        arithmetic = sum(self._matmul_seconds(*part) for part in parts)
        seconds = max(arithmetic, timing.memory_seconds(cluster, _moved_bytes(parts)))
        return Work(seconds + timing.launch_seconds(cluster), cause)

    def _matmul_seconds(self, op: Instruction, where: Computation) -> float:
        if not (contracted := re.search(r'lhs_contracting_dim\w*"?[=:][\[{]([^\]}]*)', op.line)):
            return 0
        left = where[op.operands[0]].arrays[0]
        batched = re.search(r'lhs_batch_dim\w*"?[=:][\[{]([^\]}]*)', op.line)
        k, count = _extent(left, contracted[1]), _extent(left, batched[1] if batched else "")
        results = math.prod(op.arrays[0].shape)
        if not results or not k:
            return 0
        m = math.prod(left.shape) // (k * count)
        return timing.matmul_seconds(self._cluster, left.bits // 8, count, m, results // (count * m), k)


def _extent(array: Array, dimensions: str) -> int:
    """The product of the sizes of the dimensions that an attribute lists, such as "0,2"."""
    return math.prod(array.shape[int(index)] for index in re.findall(r"\d+", dimensions))


def _attention_flops(parts: list[Part]) -> float | None:
    """A fused kernel's insides cannot be seen, so it is counted as causal attention over its largest operand."""
    op, where = parts[0]
    if STAND_IN in op.scope:  # one of its ops names the FLOPs of them all
        scopes = (part.scope for part, _ in parts if part.opcode in ("add", "multiply"))
        return next(filter(None, map(stand_in_flops, scopes)), 0)
    splash = "tpu_custom_call" in op.line and re.search(r"splash_\w*?(fwd|dq|dkv)", op.name)
    cudnn = re.search(r'custom_call_target="__cudnn\$fmha\w*?(Backward)?"', op.line)
    if not splash and not cudnn:
        return None
    queries = max((where[name].arrays[0] for name in op.operands), key=lambda array: (array.bits == 16, array.bytes))
    widths = [queries.shape[-1]] * 2
    if splash:
        gives_queries_gradient = splash[1] == "dkv" and len(op.arrays) > 2
        matmuls = SCORE_MATMULS["whole backward" if gives_queries_gradient else splash[1]]
        length = queries.shape[-2]
        window, *widths = splash_call(op.scope) or (length, *widths)
        pairs = worked_pairs(length, window, splash_block(length))
    else:
        matmuls = SCORE_MATMULS["whole backward" if cudnn and cudnn[1] else "fwd"]
        length = queries.shape[-3]
        found = re.search(r'sliding_window_length"?: ?"?(\d+)', op.line)
        pairs = worked_pairs(length, int(found[1]) if found else None, CUDNN_BLOCK)
    heads = math.prod(queries.shape[:-1]) // length
    return 2 * heads * pairs * sum(count * width for count, width in zip(matmuls, widths))


def _moved_bytes(parts: list[Part]) -> int:
    """What an instruction reads and writes. Of an array that it slices or updates in place, only the slice counts."""
    op, where = parts[0]
    written = _written_by_start(op, where) if op.opcode.endswith("-start") else op.bytes
    moved = written + sum(where[name].bytes for name in op.operands)
    counted = set[Instruction]()  # arrays of which slices have taken the place

    def whole_bytes(name: str, inside: Computation) -> int:
        is_new = inside[name] not in counted
        counted.add(inside[name])
        return inside[name].bytes * is_new

    for part, inside in parts:
        if part.opcode == "dynamic-update-slice":
            moved += inside[part.operands[1]].bytes - part.bytes - whole_bytes(part.operands[0], inside)
        elif part.opcode == "scatter":
            moved -= 2 * max(0, part.bytes - inside[part.operands[-1]].bytes)
        elif part.opcode in ("dynamic-slice", "slice", "gather") and part.bytes < inside[part.operands[0]].bytes:
            moved += part.bytes - whole_bytes(part.operands[0], inside)
    return max(moved, 0)


def _written_by_start(op: Instruction, where: Computation) -> int:
    """The result of an asynchronous op's start holds its operands too."""
    return op.bytes - sum(where[name].bytes for name in op.operands)
