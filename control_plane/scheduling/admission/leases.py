"""Divides one in-flight limit between gateways that cannot ask each other about every request.

Each gateway posts a claim, and in the same step reads the others'. It never has more rows in flight than it
has posted, and it takes up more only where the others have not posted them. So the limit holds however late
anyone reads. All work out the same division, and each moves towards its own part:

- The most urgent class is served first, whichever gateway it waits in.
- Within a class, gateways get rows by the weight of their waiting tenants.
- Where there is not enough for all, the gateway that has gone longest without sending is first.
- What nobody wants is split evenly, so that a new request seldom has to wait for it.
- A gateway that is kept waiting earns the guaranteed share.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from control_plane.scheduling.shares import earned

_BEFORE_ALL = -1


class Demand(NamedTuple):
    priority: int
    rows: int
    next_rows: int = 1  # less than its next request takes is of no use
    weight: float = 1.0


class Claim(NamedTuple):
    held_rows: int
    rows_in_flight: int
    rows_sent: int  # ever
    turn: int  # the highest has sent last
    demands: Sequence[Demand]


def divide(limit_rows: int, claims: Mapping[str, Claim]) -> dict[str, int]:
    in_turn = sorted(claims, key=lambda holder: (claims[holder].turn, holder))
    by_priority: defaultdict[int, dict[str, Demand]] = defaultdict(dict)
    for holder in in_turn:
        for demand in claims[holder].demands:
            by_priority[demand.priority][holder] = demand
    given, room = dict.fromkeys(in_turn, 0), limit_rows
    for _, demands in sorted(by_priority.items()):
        lacking = {holder: demand.rows for holder, demand in demands.items()}
        while able := {name: one for name, one in demands.items() if lacking[name] and one.next_rows <= room}:
            rows_per_weight = room / sum(demand.weight for demand in able.values())
            for holder, (_, _, step, weight) in able.items():
                rows = min(lacking[holder], max(int(rows_per_weight * weight) // step, 1) * step)
                if rows <= room:
                    given[holder] += rows
                    lacking[holder] -= rows
                    room -= rows
    for rank, holder in enumerate(reversed(in_turn)):
        given[holder] += room // len(in_turn) + (rank < room % len(in_turn))
    return given


class Lease:
    """One gateway's part of one limit."""

    def __init__(self, holder: str) -> None:
        self.granted_rows = self.rows = 0
        self._holder = holder
        self._rows_by_priority = Counter[int]()
        self._others: Mapping[str, Claim] = {}
        self._posted = Claim(0, 0, 0, 0, ())
        self._due_rows = self._rows_sent = 0
        self._credit = 0.0

    @property
    def rows_elsewhere(self) -> int:
        return sum(claim.rows_in_flight for claim in self._others.values())

    def admits(self, rows: int, limit_rows: int) -> bool:
        """A request larger than the limit needs all of it."""
        return self.rows + min(rows, limit_rows) <= self.granted_rows

    def sent(self, priority: int, rows: int) -> None:
        self.rows += rows
        self._rows_by_priority[priority] += rows
        self._rows_sent += rows
        self._credit = max(0.0, self._credit - rows)

    def ended(self, priority: int, rows: int) -> None:
        self.rows -= rows
        self._rows_by_priority[priority] -= rows

    def claim(self, limit_rows: int, backlog: Iterable[Demand]) -> Claim:
        """To be posted. What it gives up, it stops using at once."""
        demands = {priority: Demand(priority, rows) for priority, rows in (+self._rows_by_priority).items()}
        first: Demand | None = None
        for priority, rows, next_rows, weight in backlog:
            rows += demands[priority].rows if priority in demands else 0
            demands[priority] = Demand(priority, min(rows, limit_rows), min(next_rows, limit_rows), weight)
            first = first or demands[priority]
        if first is None:
            self._credit = 0.0
        elif self._credit >= first.next_rows:
            demands[_BEFORE_ALL] = Demand(_BEFORE_ALL, first.next_rows, first.next_rows)
        turn = self._posted.turn
        if self._rows_sent > self._posted.rows_sent:
            turn = 1 + max([turn, *(claim.turn for claim in self._others.values())])
        claim = Claim(0, self.rows, self._rows_sent, turn, tuple(demands.values()))
        self._due_rows = divide(limit_rows, {**self._others, self._holder: claim})[self._holder]
        self.granted_rows = min(self.granted_rows, self._due_rows)
        self._posted = claim._replace(held_rows=max(self._due_rows, self.rows))
        return self._posted

    def read(self, limit_rows: int, others: Mapping[str, Claim]) -> None:
        """Takes in the claims that stood when its own was posted."""
        own = min((demand.priority for demand in self._posted.demands), default=_BEFORE_ALL)
        for holder, claim in others.items():
            if holder in self._others and any(demand.priority < own for demand in claim.demands):
                self._credit += earned(max(0, claim.rows_sent - self._others[holder].rows_sent))
        self._others = others
        free_rows = limit_rows - sum(claim.held_rows for claim in others.values())
        self.granted_rows = min(self._due_rows, max(self.granted_rows, free_rows))
