"""Why a step takes as long as it does, and why another candidate lost."""

from typing import get_args

from spmdplan.layout.axes import SHARING_AXES, Axes
from spmdplan.layout.strategy import Remat, Strategy
from spmdplan.planner.cost.pricing import Price
from spmdplan.report.units import duration, size


def cause_of_loss(floor: Price, best: Price) -> str:
    """Memory, or else the part of the step that most exceeds the winner's.

    `floor` may be only a lower bound, which cannot tell apart the axes that only split rows, so they count as one.
    """
    if not floor.fits:
        return "memory"
    if floor.step_seconds < best.step_seconds:
        return "a near tie, on free memory"
    excess = _excess(floor, best)
    excess[" and ".join(SHARING_AXES)] = sum(excess.pop(axis) for axis in SHARING_AXES)
    return max(excess, key=excess.__getitem__)


def why_it_lost(other: Price, best: Price, crossing: Axes) -> str:
    """`crossing` holds the loser's axes that cross the network."""
    if other.host_excess:
        return f"needs {size(other.host_excess)} more of the host's memory than a device's share"
    if not other.fits:
        memory = other.memory_bytes
        return f"needs {size(memory['peak'] + memory['reserve'] - memory['capacity'])} more than a device has"
    excess = _excess(other, best)
    cause = max(excess, key=excess.__getitem__)
    if other.step_seconds <= best.step_seconds * (1 + 1e-9):
        if other.host_bytes and other.strategy.offload != best.strategy.offload:
            return "is about as fast, and offloads more"
        if (more := sum(other.memory_bytes[key] - best.memory_bytes[key] for key in ("peak", "reserve"))) > 0:
            return f"is about as fast, and leaves {size(more)} less memory free"
        return "ties with the winner"
    longer = duration(excess[cause])
    if cause == "bubble":
        return f"idles {longer} longer in the pipeline's bubble"
    if cause != "compute":
        return f"waits {longer} longer on {_axis(cause, crossing)}"
    if _recomputing(other.strategy) > _recomputing(best.strategy):
        return f"computes {longer} longer, repeating forward work to save memory"
    return f"computes {longer} longer, on smaller or padded pieces or on more of the state"


def what_bounds(price: Price, crossing: Axes) -> str:
    def shown(cause: str) -> str:
        names = {"compute": "compute", "bubble": "the pipeline's bubble"}
        name = names.get(cause) or f"waiting on {_axis(cause, crossing)}"
        return f"{name} ({price.seconds[cause] / price.step_seconds:.0%})"

    first, second, *_ = sorted(price.seconds, key=price.seconds.__getitem__, reverse=True)
    if not price.seconds[second]:
        return f"The step is bound by {shown(first)}."
    return f"The step is bound by {shown(first)}, and next by {shown(second)}."


def _excess(other: Price, best: Price) -> dict[str, float]:
    """How many more seconds than the winner a candidate spends on each cause."""
    return {cause: other.seconds.get(cause, 0) - spent for cause, spent in best.seconds.items()}


def _recomputing(strategy: Strategy) -> float:
    """Grows with the share of the forward work that is repeated."""
    count, whole = strategy.remat_layers, strategy.stage_layers
    return get_args(Remat).index(strategy.remat) * (min(1, count / whole) if count is not None and whole else 1)


def _axis(axis: str, crossing: Axes) -> str:
    return f"{axis}, across the network" if axis in crossing else axis
