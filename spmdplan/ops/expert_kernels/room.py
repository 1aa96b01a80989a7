"""The sizes of the buffers. The step allocates them, and the planner prices them."""

import math
from dataclasses import dataclass
from functools import cached_property

from spmdplan.layout.rules import ceil_div

OVERFLOW = "experts_overflow"  # names the loops that take what found no room; under an even load they do not turn

SEAT_ROOM = 1.125  # an expert's rows in the grouped matmul, over an even share
EXCHANGE_ROOM = 1.25  # the rows that one device sends another, over an even share; also the most room for seats
_DEVIATIONS = 3  # a small share varies more by chance, so it gets this many standard deviations
_ALIGNMENT = 8  # of the rows of a matmul
_MOST_TILE_ROWS = 1024
_TILES_IN_LOAD = 24
_ROUNDS_IN_EXCHANGE = 4


@dataclass(frozen=True)
class Room:
    tokens: int  # on one device
    per_token: int
    experts: int  # in all
    devices: int  # among which they are shared out
    capacity_factor: float | None

    @cached_property
    def own_experts(self) -> int:
        return ceil_div(self.experts, self.devices)

    @cached_property
    def even_load(self) -> float:
        """The rows of one expert, from all the devices."""
        return self.devices * self.tokens * self.per_token / self.experts

    @cached_property
    def most_sent(self) -> int:
        """The rows that one device has for another, if all its tokens choose that one's experts."""
        return self.tokens * min(self.per_token, self.own_experts)

    @cached_property
    def sent(self) -> int:
        """The rows that each device sends to each, itself included, in the first round."""
        return self._fitted(self.even_load * self.own_experts / self.devices, EXCHANGE_ROOM, self.most_sent)

    @cached_property
    def sent_later(self) -> int:
        """Likewise, in each further round."""
        return ceil_div(self.sent, _ROUNDS_IN_EXCHANGE)

    @cached_property
    def arrivals(self) -> int:
        """The most work that a device is given in the first round, in rows for one expert each."""
        return self.devices * self.sent if self.devices > 1 else self.tokens * self.per_token

    @cached_property
    def most_seated(self) -> int:
        """The most of those that one expert can have."""
        return min(self.arrivals, self.devices * self.tokens)

    @cached_property
    def seats(self) -> int:
        """The rows of each expert in a batched matmul."""
        by_chance = 1 + _DEVIATIONS / math.sqrt(self.even_load)
        return self._fitted(self.even_load, min(max(SEAT_ROOM, by_chance), EXCHANGE_ROOM), self.most_seated, _ALIGNMENT)

    @cached_property
    def tile(self) -> int:
        """The rows of one expert that an overflow loop takes in each turn."""
        rows = min(self.even_load / 2, self.tokens * self.per_token / _TILES_IN_LOAD, _MOST_TILE_ROWS)
        return _ALIGNMENT * math.ceil(rows / _ALIGNMENT)

    def _fitted(self, even: float, room: float, most: int, multiple: int = 1) -> int:
        rows = even * min(room, self.capacity_factor or room)
        return min(most, multiple * math.ceil(rows / multiple))
