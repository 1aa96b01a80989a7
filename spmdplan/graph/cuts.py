"""Into how many parts a batch may be cut, along its rows and its length, with no change in the result."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from spmdplan.graph.independence import Coupling, check_apart
from spmdplan.graph.ops import Segment
from spmdplan.graph.outline import Parts, check_alike
from spmdplan.layout.axes import BATCH, LENGTH
from spmdplan.layout.rules import divisors
from spmdplan.model.objective import Objective


class Limit(NamedTuple):
    most_parts: int
    reason: str  # why more would change the result


class Cuts:
    """Each size of a part takes a trace, so only the coarsest cut is tried at first, and then those that win a search.

    A cut that fails rules out every finer one. Where blocks were found, a trace is of all the layers and takes seconds,
    as one of several stacks may. There, and for a config's family, whose cuts seldom fail, the coarsest cut is tried
    only after another has failed.
    """

    def __init__(
        self,
        objective: Objective,
        segments: Sequence[Segment],
        trace: Callable[[tuple[tuple[str, int], ...], bool], Sequence[Segment] | None],
        may_redraw: bool = False,
    ) -> None:
        self._objective, self._segments, self._trace, self._may_redraw = objective, segments, trace, may_redraw
        self._limits: dict[str, Limit | None] = {}
        self._differences: dict[tuple[object, bool], str | None] = {}

    def limit(self, name: str) -> Limit | None:
        """None if no cut of that dimension has failed so far."""
        if name not in self._limits:
            is_lazy = self._objective.is_found or self._objective.is_family or len(self._objective.stacks) > 1
            reason = self._coupling(name) or (None if is_lazy else self._difference({name: self._coarsest(name)}))
            self._limits[name] = Limit(1, reason) if reason else None
        return self._limits[name]

    def refusal(self, name: str, parts: int) -> str | None:
        """Why that many parts are known to change the result. It traces no new size: `try_cut` does."""
        limit = self.limit(name) if parts > 1 else None
        return limit.reason if limit and parts > limit.most_parts else None

    def try_cut(self, rows: int, length: int, with_layers: bool = True) -> bool:
        """Traces one part of a batch that is cut so many ways, and says whether it is like the whole.

        If it is not, that cut is refused from now on. A cut of the rows that is refused already must have been pinned,
        so it is let through. Without `with_layers`, the part is one on which only the entry and the exit run.
        """
        rows = 1 if self.refusal(BATCH, rows) else rows
        if not (reason := self._difference({BATCH: rows, LENGTH: length}, with_layers)):
            return True
        if own := self._difference({LENGTH: length}):
            self._refuse(LENGTH, length, own)
        else:
            self._refuse(BATCH, rows, reason)
        return False

    def _refuse(self, name: str, parts: int, reason: str) -> None:
        at_once = self._difference({name: self._coarsest(name)})
        self._limits[name] = Limit(1, at_once) if at_once else Limit(parts - 1, reason)

    @cached_property
    def draws_for_whole_batch(self) -> bool:
        if self._objective.is_staged:
            return False
        draws = {tensor for segment in self._segments for tensor in segment.draws}
        return any(not draws.isdisjoint(op.inputs) for segment in self._segments for op in segment.ops)

    def _coupling(self, name: str) -> str | None:
        """What forbids a cut into any number of parts."""
        head = self._segments[-1]
        if not any(name in tensor.names for tensor in head.batch):
            return f"no dimension of the batch with more than one entry is named {name}"
        if state := [path for path in self._objective.updated if path not in self._objective.counters]:
            return f"the loss updates {state[0]}"
        if name != BATCH and any(tensor.shape for tensor in head.aux):
            return "the loss returns aux that is not only scalars"
        if self.draws_for_whole_batch and not self._may_redraw:
            return "the loss draws random numbers for the batch as a whole"
        try:
            check_apart(self._segments, name, self._may_redraw)
        except Coupling as reason:
            return str(reason)
        return None

    def _coarsest(self, name: str) -> int:
        sizes = (size for t in self._segments[-1].batch for own, size in zip(t.names, t.shape) if own == name)
        return divisors(math.gcd(*sizes))[:2][-1]

    def _difference(self, parts: Parts, with_layers: bool = True) -> str | None:
        cut = tuple((name, count) for name, count in parts.items() if count > 1)
        if cut and (cut, with_layers) not in self._differences:
            self._differences[cut, with_layers] = self._compare(dict(cut), with_layers)
        return self._differences.get((cut, with_layers))

    def _compare(self, parts: Parts, with_layers: bool) -> str | None:
        if (segments := self._trace(tuple(parts.items()), with_layers)) is None:
            return f"the model does not take another size of {' and '.join(parts)}"
        try:
            wholes = [segment for segment in self._segments if with_layers or not segment.is_layer]
            for whole, part in zip(wholes, segments, strict=True):
                check_alike(whole, part, parts)
        except Coupling as reason:
            return str(reason)
        return None
