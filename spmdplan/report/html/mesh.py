"""The mesh on its nodes. Only a few runs of devices are drawn, so the picture does not grow with the cluster."""

import math
from collections.abc import Iterable

from markupsafe import Markup

from spmdplan.report.html.charts import AXIS_COLOURS, FAINT, rectangle, svg, text
from spmdplan.report.html.markup import caption, section
from spmdplan.report.plan_report import PlanReport

_RUN = 8  # the most consecutive devices that are drawn together
_FEWEST_RUNS = 4  # that are drawn, if the cluster has as many
_CELL, _ROW, _LEFT, _TOP = 21, 23, 70, 38


def mesh_picture(plan: PlanReport) -> Markup | None:
    """A column for each device and a row for each mesh axis. One device has no picture."""
    sizes = {axis: plan.strategy.sizes[axis] for axis in plan.strategy.active(plan.mesh_order)}
    if not sizes:
        return None
    strides = {axis: math.prod(list(sizes.values())[at + 1 :]) for at, axis in enumerate(sizes)}
    devices, in_node = plan.cluster.devices, plan.cluster.devices_per_node
    noun = "slice" if plan.cluster.platform == "tpu" else "node"
    cell_width = max(_CELL, 8 * len(str(max(sizes.values()) - 1)) + 3)

    def column(device: int, left: int) -> Iterable[Markup]:
        for row, (axis, stride) in enumerate(strides.items()):
            top = _TOP + row * _ROW
            is_peer = device % stride == 0 and device < stride * sizes[axis]  # of device 0, along this axis
            yield rectangle(left, top, cell_width - 1, _ROW - 3, AXIS_COLOURS[axis] if is_peer else FAINT)
            look = {"class_": "dark"} if is_peer else {"opacity": 0.7}
            yield text(left + cell_width / 2 - 0.5, top + 14, device // stride % sizes[axis], "middle", **look)

    shapes = []
    x, next_device = _LEFT, 0
    for run in _runs(devices, in_node, strides.values()):
        if run.start != next_device:
            shapes.append(text(x + 2, _TOP + _ROW * len(sizes) / 2 + 2, "…", "middle"))
            x += 14
        shapes.append(text(x, 13, f"{noun} {run.start // in_node:,}", font_weight=600))
        shapes.append(text(x, 29, f"devices {run.start:,} to {run[-1]:,}" if len(run) > 1 else f"device {run.start:,}"))
        for place, device in enumerate(run):
            shapes += column(device, x + place * cell_width)
        label_width = 80 + 12 * len(f"{run[-1]:,}")
        x += max(len(run) * cell_width, label_width) + 10
        next_device = run.stop
    for row, (axis, size) in enumerate(sizes.items()):
        shapes.append(text(0, _TOP + row * _ROW + 14, f"{axis} {size:,}", font_weight=600))

    node_count = math.ceil(devices / in_node)
    nodes = f"{node_count:,} {noun}s" if node_count > 1 else f"1 {noun}"
    crossing = ", ".join(plan.crosses_network) or "nothing"
    return section(
        "The mesh",
        svg(x, _TOP + _ROW * len(sizes), "the mesh on its nodes", *shapes),
        caption(
            f"{nodes} with {in_node:,} devices. A column is a device, with its place "
            f"on each axis; in colour are those that device 0 talks to. Across the network: {crossing}."
        ),
    )


def _runs(devices: int, in_node: int, strides: Iterable[int]) -> list[range]:
    """The runs that hold device 0, its neighbour on each axis, and the last device. No run spans two nodes."""

    def run_around(device: int) -> range:
        node_start = device - device % in_node
        start = device - (device - node_start) % _RUN
        return range(start, min(start + _RUN, node_start + in_node, devices))

    runs = set(map(run_around, (0, *strides, devices - 1)))
    for device in range(min(devices, _FEWEST_RUNS * _RUN)):
        if len(runs) < _FEWEST_RUNS:
            runs.add(run_around(device))
    return sorted(runs, key=lambda run: run.start)
