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

import math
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


def _first_unmet(demands: Iterable[Demand], given_rows: int) -> float:
    """The priority of the most urgent class that these rows do not cover."""
    for demand in sorted(demands):
        if demand.priority != _BEFORE_ALL and (given_rows := given_rows - demand.rows) < 0:
            return demand.priority
    return math.inf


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
        # The most urgent class that the others have at all, and that they have no room for.
        self._wanted_elsewhere = self._waiting_elsewhere = math.inf

    @property
    def rows_elsewhere(self) -> int:
        return sum(claim.rows_in_flight for claim in self._others.values())

    def admits(self, priority: int, rows: int, limit_rows: int) -> bool:
        """A request larger than the limit needs all of it."""
        rows = min(rows, limit_rows)
        # Between two claims, rows that an urgent request has left must not pass to a less urgent one.
        has_turn = priority <= self._waiting_elsewhere or self._credit >= rows
        return has_turn and self.rows + rows <= self.granted_rows

    def sent(self, priority: int, rows: int) -> None:
        self.rows += rows
        self._rows_by_priority[priority] += rows
        self._rows_sent += rows
        is_behind = priority > self._wanted_elsewhere
        self._credit = max(0.0, self._credit - rows) if is_behind else self._credit + earned(rows)

    def ended(self, priority: int, rows: int) -> None:
        self.rows -= rows
        self._rows_by_priority[priority] -= rows

    def claim(self, limit_rows: int, backlog: Iterable[Demand]) -> Claim:
        """To be posted. What it gives up, it stops using at once."""
        demands = {priority: Demand(priority, rows) for priority, rows in (+self._rows_by_priority).items()}
        waiting = []
        for priority, rows, next_rows, weight in backlog:
            rows += demands[priority].rows if priority in demands else 0
            demands[priority] = Demand(priority, min(rows, limit_rows), min(next_rows, limit_rows), weight)
            waiting.append(demands[priority])
        behind = [demand for demand in waiting if demand.priority > self._wanted_elsewhere]
        self._credit = min(self._credit, limit_rows) if behind else 0.0
        if behind and behind[0] is waiting[0] and self._credit >= behind[0].next_rows:
            demands[_BEFORE_ALL] = Demand(_BEFORE_ALL, behind[0].next_rows, behind[0].next_rows)
        turn = self._posted.turn
        if self._rows_sent > self._posted.rows_sent:
            turn = 1 + max([turn, *(claim.turn for claim in self._others.values())])
        claim = Claim(0, self.rows, self._rows_sent, turn, tuple(demands.values()))
        given = divide(limit_rows, {**self._others, self._holder: claim})
        self._due_rows = given[self._holder]
        self._waiting_elsewhere = min(
            (_first_unmet(other.demands, given[holder]) for holder, other in self._others.items()),
            default=math.inf,
        )
        self.granted_rows = min(self.granted_rows, self._due_rows)
        self._posted = claim._replace(held_rows=max(self._due_rows, self.rows))
        return self._posted

    def read(self, limit_rows: int, others: Mapping[str, Claim]) -> None:
        """Takes in the claims that stood when its own was posted."""
        own = max((demand.priority for demand in self._posted.demands), default=_BEFORE_ALL)
        self._wanted_elsewhere = math.inf
        for holder, claim in others.items():
            wanted = _first_unmet(claim.demands, 0)
            self._wanted_elsewhere = min(self._wanted_elsewhere, wanted)
            if wanted < own and holder in self._others:
                self._credit += earned(max(0, claim.rows_sent - self._others[holder].rows_sent))
        self._others = others
        free_rows = limit_rows - sum(claim.held_rows for claim in others.values())
        self.granted_rows = min(self._due_rows, max(self.granted_rows, free_rows))
