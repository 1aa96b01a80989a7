"""The least that a layer's weight can cost for each of its elements, found by pricing an ideal weight's route."""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from spmdplan.layout.axes import DATA_AXES, GATHER_AXES, Axes
from spmdplan.layout.route import Placement, Route, When, may_add_in_matmuls, route_of
from spmdplan.layout.rules import ways
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost.route_price import ADDING_PASSES, SUM_BYTES, RoutePrice, itemsize_of

Traffic = dict[Axes, float]  # by the axes that it crosses: the bytes of a gather that takes as long


class UnitCost(NamedTuple):
    """For one element of the weight that a device computes with."""

    stored_ways: int  # how many devices share its master copy
    gradient_ways: int  # how many share its gradient's sum
    copy_bytes: float  # of the copy that ZeRO's gather leaves beside the master
    handling_bytes: float  # of memory traffic for each use
    adding_bytes: float  # the part of those that is spared where a matmul adds its gradient to the total
    each_use: Traffic
    each_step: Traffic


def unit_cost(mesh: Strategy, zero: int, replica_axes: Axes, dtypes: tuple[str, str], own_axes: Axes = ()) -> UnitCost:
    """The other axes only change how large the weight is, so meshes that differ in those share one result.

    So do `own_axes`, along which each device has its own experts. `dtypes` are the weight's and its gradient's.
    """
    sizes = tuple([1 if axis in own_axes else mesh.sizes[axis] for axis in DATA_AXES])
    if own_axes:
        replica_axes = tuple([axis for axis in replica_axes if axis not in own_axes])
    return _unit_cost(sizes, zero, mesh.is_one_pass, replica_axes, *dtypes)


@lru_cache(maxsize=2**14)
def _unit_cost(
    sizes: tuple[int, ...], zero: int, is_one_pass: bool, replica_axes: Axes, narrowest: str, dtype: str
) -> UnitCost:
    """The ideal weight is stored in its narrowest dtype, and every axis splits it without padding."""
    strategy = Strategy.of(**dict(zip(DATA_AXES, sizes)), zero=zero, microbatches=1 if is_one_pass else 2)
    gathered, elements = strategy.active(GATHER_AXES), strategy.devices
    compute, held, stored = ((), ()), ((), gathered), ((), gathered + strategy.zero_axes)
    place = Placement((), (1, elements), compute, held, stored, narrowest, narrowest, stacked=True, trained=True)
    route = route_of(place, strategy, replica_axes, dtype)
    price = RoutePrice("", route, strategy)

    def sent(*when: When) -> Traffic:
        totals: Traffic = defaultdict(int)
        for collective in (*price.gathers(*when), *price.sums(when[0])):
            passes = 2 if collective.kind == "all-reduce" else 1
            totals[collective.axes] += passes * collective.count * collective.bytes
        return totals

    each_use = _or_cheaper(sent(When.USE, When.FIRST_USE), route, strategy, elements * itemsize_of(dtype))
    return UnitCost(
        stored_ways=elements // price.stored_elements,
        gradient_ways=elements * SUM_BYTES // price.gradient_bytes,
        copy_bytes=price.copy_bytes / elements,
        handling_bytes=price.handling_bytes / elements,
        adding_bytes=ADDING_PASSES * price.gradient_bytes / elements * may_add_in_matmuls(strategy),
        each_use={axes: size / elements for axes, size in each_use.items()},
        each_step={axes: size / elements for axes, size in sent(When.STEP).items()},
    )


def _or_cheaper(sent: Traffic, route: Route, strategy: Strategy, gradient_bytes: int) -> Traffic:
    """Adds the least that the compiler's own sums take, and allows for a weight that is not split at all."""
    gathered = route.moves[-1].axes
    if unreplicated := route.unreplicated_axes:  # such a sum is at least a scatter
        sent[unreplicated] += gradient_bytes // ways(set(gathered) - set(unreplicated), strategy.sizes)
    if gathered:  # a weight that FSDP leaves whole is never gathered, and its gradient is all-reduced
        sent[gathered] = min(sent[gathered], 2 * gradient_bytes)
    return sent
