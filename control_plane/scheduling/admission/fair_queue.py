"""One class's backlog, shared between tenants by weight.

This is the Virtual Token Counter of Sheng et al. (arXiv 2401.00588): the tenant that has been served
least for its weight goes next, and one that returns from idleness has not banked the idle time.
"""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from control_plane.scheduling.admission.request import QueuedRequest


@dataclass(slots=True, eq=False)
class _Lane:
    weight: float
    served: float = 0.0
    work: float = 0.0
    size_bytes: int = 0
    tickets: OrderedDict[QueuedRequest, None] = field(default_factory=OrderedDict)
    entry: int = -1  # which of its entries in the heap is current


class FairQueue:
    def __init__(self) -> None:
        self.work = 0.0
        self.size_bytes = 0
        self._count = 0
        self._lanes: dict[str, _Lane] = {}
        self._heap: list[tuple[float, int, _Lane]] = []
        self._entries = itertools.count()
        self._waiting_weight = 0.0
        self._least_served = 0.0

    def __len__(self) -> int:
        return self._count

    def held_by(self, tenant: str) -> tuple[int, int]:
        """Its requests and its bytes."""
        lane = self._lanes.get(tenant)
        return (len(lane.tickets), lane.size_bytes) if lane else (0, 0)

    def work_ahead_of(self, ticket: QueuedRequest) -> float:
        """What a newcomer would wait for: its tenant's backlog, and the others' share of the same time."""
        lane = self._lanes.get(ticket.tenant)
        own_work = lane.work if lane else 0.0
        others_weight = self._waiting_weight - (lane.weight if lane and lane.tickets else 0.0)
        others_share = (own_work + ticket.work) * others_weight / ticket.weight
        return max(0.0, own_work + min(self.work - own_work, others_share))

    def push(self, ticket: QueuedRequest) -> None:
        lane = self._lanes.get(ticket.tenant) or self._lanes.setdefault(ticket.tenant, _Lane(ticket.weight))
        # Settings can be read again, with another weight.
        self._waiting_weight += ticket.weight - lane.weight if lane.tickets else 0
        lane.weight = ticket.weight
        if not lane.tickets:
            self.peek()
            lane.served = max(lane.served, self._least_served)
            self._waiting_weight += lane.weight
            self._enter(lane)
        lane.tickets[ticket] = None
        self._count_in(lane, ticket, 1)

    def peek(self) -> QueuedRequest | None:
        while self._heap:
            served, entry, lane = self._heap[0]
            if entry == lane.entry:
                self._least_served = served
                return next(iter(lane.tickets))
            heapq.heappop(self._heap)
        return None

    def remove(self, ticket: QueuedRequest) -> None:
        lane = self._lanes[ticket.tenant]
        del lane.tickets[ticket]
        self._count_in(lane, ticket, -1)
        if not lane.tickets:
            self._waiting_weight -= lane.weight
            lane.entry = -1

    def charge(self, tenant: str, work: float) -> None:
        """A negative amount gives back what was charged in advance."""
        lane = self._lanes[tenant]
        lane.served += work / lane.weight
        if lane.tickets:
            self._enter(lane)
        elif not self._count:
            self._least_served = max(self._least_served, lane.served)

    def _count_in(self, lane: _Lane, ticket: QueuedRequest, sign: int) -> None:
        self._count += sign
        for holder in (self, lane):
            holder.work += sign * ticket.work
            holder.size_bytes += sign * ticket.size_bytes

    def _enter(self, lane: _Lane) -> None:
        if len(self._heap) > 4 * len(self._lanes) + 16:
            self._heap = [each for each in self._heap if each[1] == each[2].entry]
            heapq.heapify(self._heap)
        lane.entry = next(self._entries)
        heapq.heappush(self._heap, (lane.served, lane.entry, lane))
