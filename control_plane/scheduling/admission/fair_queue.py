"""One class's backlog, shared between tenants by weight.

This is the Virtual Token Counter of Sheng et al. (arXiv 2401.00588): the tenant that has been served
least for its weight goes next, and one that returns from idleness has not banked the idle time.
"""

import heapq
import itertools
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from control_plane.scheduling.admission.request import QueuedRequest


@dataclass(slots=True, eq=False)
class _Tenant:
    weight: float = 1.0
    served: float = 0.0
    work: float = 0.0
    size_bytes: int = 0
    requests: OrderedDict[QueuedRequest, None] = field(default_factory=OrderedDict)
    entry: int = -1  # which of its entries in the heap is current


class FairQueue:
    def __init__(self) -> None:
        self.work = 0.0
        self.size_bytes = 0
        self._count = 0
        self._tenants: dict[str, _Tenant] = defaultdict(_Tenant)
        self._heap: list[tuple[float, int, _Tenant]] = []
        self._entries = itertools.count()
        self._waiting_weight = 0.0
        self._least_served = 0.0

    def __len__(self) -> int:
        return self._count

    @property
    def waiting_weight(self) -> float:
        return self._waiting_weight

    def held_by(self, tenant: str) -> tuple[int, int]:
        """Its requests and its bytes."""
        own = self._tenants[tenant]
        return len(own.requests), own.size_bytes

    def work_ahead_of(self, request: QueuedRequest) -> float:
        """What a newcomer would wait for: its tenant's backlog, and the others' share of the same time."""
        own = self._tenants[request.tenant]
        others_weight = self._waiting_weight - (own.weight if own.requests else 0.0)
        others_share = (own.work + request.work) * others_weight / request.weight
        return max(0.0, own.work + min(self.work - own.work, others_share))

    def push(self, request: QueuedRequest) -> None:
        own = self._tenants[request.tenant]
        # Settings can be read again, with another weight.
        self._waiting_weight += request.weight - own.weight if own.requests else 0
        own.weight = request.weight
        if not own.requests:
            self.peek()
            own.served = max(own.served, self._least_served)
            self._waiting_weight += own.weight
            self._enter(own)
        own.requests[request] = None
        self._count_in(own, request, 1)

    def peek(self) -> QueuedRequest | None:
        while self._heap:
            served, entry, own = self._heap[0]
            if entry == own.entry:
                self._least_served = served
                return next(iter(own.requests))
            heapq.heappop(self._heap)
        return None

    def remove(self, request: QueuedRequest) -> None:
        own = self._tenants[request.tenant]
        del own.requests[request]
        self._count_in(own, request, -1)
        if not own.requests:
            self._waiting_weight -= own.weight
            own.entry = -1

    def charge(self, tenant: str, work: float) -> None:
        """A negative amount gives back what was charged in advance."""
        own = self._tenants[tenant]
        own.served += work / own.weight
        if own.requests:
            self._enter(own)
        elif not self._count:
            self._least_served = max(self._least_served, own.served)

    def _count_in(self, own: _Tenant, request: QueuedRequest, sign: int) -> None:
        self._count += sign
        for holder in (self, own):
            holder.work += sign * request.work
            holder.size_bytes += sign * request.size_bytes

    def _enter(self, own: _Tenant) -> None:
        if len(self._heap) > 4 * len(self._tenants) + 16:
            self._heap = [entry for entry in self._heap if entry[1] == entry[2].entry]
            heapq.heapify(self._heap)
        own.entry = next(self._entries)
        heapq.heappush(self._heap, (own.served, own.entry, own))
