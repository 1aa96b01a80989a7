"""Completion: dimensions that an operation ties together are one class, with the name that any was given."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from spmdplan.errors import InputError
from spmdplan.graph.ops import Op, Tensor
from spmdplan.layout.rules import Names
from spmdplan.ops.names import names_in

Dimension = tuple[Tensor, int]


class Classes:
    """Union-find over dimensions. One of size 1 joins no class, since broadcasting would tie it to any."""

    def __init__(self) -> None:
        self._parent: dict[Dimension, Dimension] = {}
        self._given: dict[Dimension, tuple[str, str]] = {}  # for a class: its name, and where that was given
        self._offers: dict[Dimension, list[tuple[str, str]]] = {}  # the same, from parameters, which may disagree
        self.dropped: list[str] = []
        self._tensors: dict[Tensor, None] = {}
        self._spare_names = (f"axis{number}" for number in itertools.count())

    def add(self, op: Op) -> None:
        first: dict[object, Dimension] = {}
        for tensor, labels in op.labelled():
            self._tensors[tensor] = None
            for index, label in enumerate(labels):
                if label is not None and tensor.shape[index] > 1:
                    self._union(first.setdefault(label, (tensor, index)), (tensor, index))
        names = names_in(op.mark)
        if names and len(names) == len(op.inputs[0].shape):  # the model's own vmap adds a dimension that has none
            self.give(op.inputs[0], names, f"an activation of shape {op.inputs[0].shape}")

    def tie(self, tensors: Iterable[Tensor]) -> None:
        """Ties tensors by their last dimensions, so that a layer's slice is tied to its stack."""
        first, *others = tensors
        self._tensors.update(dict.fromkeys((first, *others)))
        for other in others:
            for mine, theirs in zip(reversed(range(len(first.shape))), reversed(range(len(other.shape)))):
                if first.shape[mine] > 1:
                    self._union((first, mine), (other, theirs))

    def give(self, tensor: Tensor, names: Names, place: str) -> None:
        self._tensors[tensor] = None
        for index, name in enumerate(names):
            if name is not None and tensor.shape[index] > 1:
                self._name(self._find((tensor, index)), name, f"dimension {index} of {place}")

    def offer(self, tensor: Tensor, names: Names, place: str) -> None:
        """Like `give`, but a name that another parameter's contradicts is dropped, and is no error."""
        self._tensors[tensor] = None
        for index, name in enumerate(names):
            if name is not None and tensor.shape[index] > 1:
                self._offers[tensor, index] = [(name, f"dimension {index} of {place}")]

    def _take_offers(self) -> None:
        """A class takes the name that most of its parameters have. Two that had to choose never take the same one."""
        by_class: dict[Dimension, list[tuple[str, str]]] = defaultdict(list)
        for dimension, offers in self._offers.items():
            by_class[self._find(dimension)] += offers
        chosen: set[str] = set()
        for root, offers in sorted(by_class.items(), key=lambda item: -len(item[1])):
            names = [name for name, _ in Counter(name for name, _ in offers).most_common()]
            if len(names) > 1 and root not in self._given:
                names = [name for name in names if name not in chosen][:1]
                chosen.update(names)
            for name, place in offers:
                if name in names:
                    self._name(root, name, place)
                else:
                    self.dropped.append(f"{name} on {place}")
        self._offers = {}

    def finish(self) -> None:
        """Names the tensors added since the last call. A class with no name is a logical axis all the same."""
        self._take_offers()
        taken = {name for name, _ in self._given.values()}
        for tensor in self._tensors:
            roots = [self._find((tensor, index)) if size > 1 else None for index, size in enumerate(tensor.shape)]
            for root in roots:
                if root is not None and root not in self._given:
                    self._given[root] = next(name for name in self._spare_names if name not in taken), ""
            tensor.names = tuple(None if root is None else self._given[root][0] for root in roots)
        self._tensors = {}

    def _find(self, dimension: Dimension) -> Dimension:
        root = dimension
        while root in self._parent:
            root = self._parent[root]
        while dimension != root:
            self._parent[dimension], dimension = root, self._parent[dimension]
        return root

    def _union(self, first: Dimension, second: Dimension) -> None:
        first, second = self._find(first), self._find(second)
        if first != second:
            self._parent[second] = first
            if second in self._given:
                self._name(first, *self._given.pop(second))

    def _name(self, root: Dimension, name: str, place: str) -> None:
        known, known_place = self._given.setdefault(root, (name, place))
        if known != name and known_place and place:
            raise InputError(
                f"the model ties {known_place}, named {known}, to {place}, named {name}; give both one name"
            )
