"""Small schedules, written as the compilers write them, whose times can be worked out by hand."""

import pytest

from spmdplan.checks.replay import replay
from spmdplan.layout.cluster import Cluster, find_hardware

NEGLIGIBLE = ("matmul_ramp", "launch_microseconds", "collective_microseconds", "link_hop_microseconds")
# A matmul of 1000 x 1000 x 1000 takes 2 ms. Gathering 2 MB between two devices takes 1 ms, or 10 ms across the network.
ROUND = dict.fromkeys((*NEGLIGIBLE, "network_hop_microseconds"), 1e-9) | {
    "half_tflops": 1,
    "matmul_efficiency": 1,
    "network_efficiency": 1,
    "attention_efficiency": 0.5,
    "memory_gb_per_second": 1000,
    "link_gb_per_second": 1,
    "link_efficiency": 1,
    "network_gbit": 0.8,
    "devices_per_node": 2,
    "clock_ghz": 2,
}
CLUSTER = Cluster(find_hardware("h100").model_copy(update=ROUND), 4)
GROUPS = {"dp": "{{0,2},{1,3}}", "tp": "{{0,1},{2,3}}"}

MATMUL = "%y = bf16[1000,1000]{1,0} dot(%x, %x), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
DONE = "%whole = bf16[1000,1000]{1,0} all-gather-done(%start)"


def start(axis="tp", name="start", more=""):
    result = "(bf16[500,1000]{1,0}, bf16[1000,1000]{1,0})"
    return f"%{name} = {result} all-gather-start(%half), replica_groups={GROUPS[axis]}, dimensions={{0}}{more}"


def computation(header, *lines):
    given = "%x = bf16[1000,1000]{1,0} parameter(0)", "%half = bf16[500,1000]{1,0} parameter(1)"
    return "\n  ".join([f"{header} (x: bf16[1000,1000]) -> () {{", *given, *lines]) + "\n}\n"


def replayed(*lines, before=""):
    return replay(before + computation("ENTRY %main", *lines), CLUSTER, {"dp": 2, "tp": 2})


def causes(found):
    return {str(cause): seconds for cause, seconds in found.causes.items()}


def milliseconds(found):
    return pytest.approx((1000 * found.seconds, 1000 * found.waiting), abs=1e-6)


@pytest.mark.parametrize(
    ("lines", "step", "waiting"),
    [
        ((start(), MATMUL, DONE), 2, 0),
        ((start(), DONE, MATMUL), 3, 1),
        ((start(more=', backend_config={"is_sync":true}'), MATMUL, DONE), 3, 1),
        ((start("dp"), MATMUL, DONE), 10, 8),
        ((start("dp", "first"), start(), MATMUL, DONE), 11, 9),
    ],
    ids=["hidden", "awaited at once", "synchronous", "across the network", "queued behind another"],
)
def test_a_collective_is_waited_for_only_as_long_as_no_work_runs_beside_it(lines, step, waiting):
    found = replayed(*lines)
    assert milliseconds(found) == (step, waiting)
    assert sum(found.causes.values()) == pytest.approx(found.seconds)


def test_a_wait_is_put_down_to_its_kind_and_mesh_axis():
    found = replayed(start("dp"), MATMUL, DONE)
    assert causes(found) == pytest.approx({"waiting on dp": 0.008, "matmul": 0.002})
    [wait] = found.waits
    assert (wait.kind, wait.axes, wait.dtype) == ("all-gather", ("dp",), "bfloat16")
    assert (wait.seconds, wait.waiting) == pytest.approx((0.01, 0.008))


def test_time_in_the_queue_is_put_down_to_the_collective_that_holds_the_links():
    found = replayed(start("dp", "first"), start(), MATMUL, DONE)
    assert {wait.axes[0]: wait.waiting for wait in found.waits} == pytest.approx({"dp": 0.008, "tp": 0.001})


def test_an_op_is_named_by_its_work_its_result_and_its_pass():
    [op] = replayed(MATMUL + ', metadata={op_name="jit(step)/layers_backward/while/body/transpose"}').ops
    assert op.op == "matmul to bfloat16[1000, 1000], backward"


def test_a_loop_counts_each_turn_and_one_turn_of_the_layers_is_drawn():
    before = computation("%body", start("dp"), MATMUL, DONE) + computation("%test", "%n = s32[] constant(5)")
    loop = '%loop = () while(%x), condition=%test, body=%body, metadata={op_name="jit(step)/layers_forward/while"}'
    found = replayed(loop, before=before)
    assert milliseconds(found) == (50, 40)
    assert [(str(op.cause), op.count) for op in found.ops] == [("waiting on dp", 5), ("matmul", 5)]
    [lanes] = found.lanes
    drawn = [(str(span.cause), round(1000 * span.start)) for span in lanes.compute + lanes.communication]
    assert (lanes.name, drawn) == ("forward", [("matmul", 0), ("waiting on dp", 2), ("dp", 0)])


def test_a_tpus_own_estimate_is_used_where_it_gives_one():
    found = replayed(MATMUL + ', backend_config={"window_config":{"estimated_cycles":"14000000"}}')
    assert milliseconds(found) == (7, 0)


def test_a_write_into_a_stack_costs_its_slice_and_a_fill_the_whole_stack():
    fill = "%stack = bf16[100,1000,1000]{2,1,0} broadcast(%zero), dimensions={}"
    write = "%new = bf16[100,1000,1000]{2,1,0} dynamic-update-slice(%stack, %x, %zero)"
    found = replayed("%zero = bf16[] constant(0)", fill, write)
    assert causes(found) == pytest.approx({"fill": 200e6 / 1e12, "other work": 4e6 / 1e12}, rel=1e-3)


@pytest.mark.parametrize(("target", "matmuls"), [("fmhaSoftmax", 2), ("fmhaSoftmaxBackward", 5)])
def test_cudnn_attention_is_counted_as_causal_at_the_files_efficiency(target, matmuls):
    q = "%q = bf16[1,1000,10,100]{3,2,1,0} parameter(2)"
    call = f'%out = bf16[1,1000,10,100]{{3,2,1,0}} custom-call(%q, %q, %q), custom_call_target="__cudnn${target}"'
    flops = matmuls * 2 * 10 * 100 * 1000**2 / 2
    assert causes(replayed(q, call)) == pytest.approx({"attention": flops / 0.5e12})


@pytest.mark.parametrize(
    ("shape", "name", "attributes", "flops"),
    [
        (  # 15 tiles of 128, in two matmuls
            "1,1024,10,100",
            "out",
            '"__cudnn$fmhaSoftmax", backend_config={"sliding_window_length":128}',
            2 * 15 * 128**2 * 10 * (100 + 100),
        ),
        (  # 15 blocks of 512, in two matmuls as wide as q and one as wide as v
            "1,10,4096,100",
            "splash_mha_dq",
            '"tpu_custom_call", metadata={op_name="window_and_widths_512_100_60"}',
            2 * 15 * 512**2 * 10 * (200 + 60),
        ),
    ],
)
def test_a_kernel_with_a_window_is_counted_by_the_blocks_that_it_visits(shape, name, attributes, flops):
    array = f"bf16[{shape}]{{3,2,1,0}}"
    call = f"%{name} = {array} custom-call(%q, %q, %q), custom_call_target={attributes}"
    assert causes(replayed(f"%q = {array} parameter(2)", call)) == pytest.approx({"attention": flops / 0.5e12})
