"""What an optimizer's work on whole matrices costs under each weight's deal: its time, traffic and memory."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from spmdplan.graph.optimizer import MatrixWork
from spmdplan.layout.cluster import Cluster
from spmdplan.layout.matrices import deal_of
from spmdplan.layout.route import Route
from spmdplan.layout.rules import ceil_div
from spmdplan.layout.strategy import Strategy
from spmdplan.planner.cost import timing
from spmdplan.planner.cost.collectives import Collective

_DTYPE, _ITEMSIZE = "float32", 4
_HELD_MATRICES, _HELD_SQUARES = 2, 2  # at once: an iteration's input and result, and its two square products
_MOVES = 4  # how often a round reads and writes its matrix, to take it, join it, cut it and put it back


class MatrixPrice(NamedTuple):
    seconds: float
    working_bytes: int  # of the largest round, since one runs at a time
    traffic: list[Collective]


class MatrixPricer:
    def __init__(self, work: Mapping[str, MatrixWork], cluster: Cluster) -> None:
        self._work = work
        self._seconds = {path: _seconds_of_one(own, cluster) for path, own in work.items()}

    def price(self, routes: Mapping[str, Route], strategy: Strategy) -> MatrixPrice:
        seconds, working, traffic = 0.0, 0, []
        for path, work in self._work.items():
            deal = deal_of(routes[path].place, work.matrices, strategy)
            size = deal.pieces * math.prod(deal.piece) * _ITEMSIZE
            seconds += deal.rounds * self._seconds[path]
            iterating = _HELD_MATRICES * size + _HELD_SQUARES * min(work.sides) ** 2 * _ITEMSIZE
            working = max(working, iterating, (deal.copies + 1) * size)
            if deal.pieces > 1:
                why = f"trades pieces of {path} for whole matrices, and back, for the optimizer"
                traffic.append(Collective("all-to-all", deal.piece_axes, _DTYPE, size, 2 * deal.rounds, why))
            if deal.copies > 1:
                why = f"gathers the optimizer's updates of {path}"
                traffic.append(Collective("all-gather", deal.copy_axes, _DTYPE, deal.copies * size, deal.rounds, why))
        return MatrixPrice(seconds, working, traffic)

    def least_seconds(self, devices: int) -> float:
        """If no device repeats another's work."""
        return sum(ceil_div(work.count, devices) * self._seconds[path] for path, work in self._work.items())


def _seconds_of_one(work: MatrixWork, cluster: Cluster) -> float:
    """Each product is also scaled and added to another array."""
    moved = 2 * _MOVES * math.prod(work.sides) + sum(2 * count * m * n for count, m, n, _ in work.matmuls)
    launches = _MOVES + sum(count for count, *_ in work.matmuls)
    matmuls = sum(timing.matmul_seconds(cluster, _ITEMSIZE, *own) for own in work.matmuls)
    return matmuls + timing.memory_seconds(cluster, moved * _ITEMSIZE) + launches * timing.launch_seconds(cluster)
