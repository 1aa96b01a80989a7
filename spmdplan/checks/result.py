"""What every check returns."""

import copy
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class Result:
    _document: dict[str, Any]

    @property
    def ok(self) -> bool:
        return self._document["ok"]

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._document)

    def __bool__(self) -> bool:
        return self.ok
