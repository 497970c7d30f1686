"""Chooses the replica of each request that leaves a queue, and keeps count of its load."""

import time
from asyncio import TimerHandle
from collections.abc import Collection, Sequence
from typing import Self

from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.leases import Leases, Waiter
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import SHARED, Replica
from control_plane.gateway.upstreams.upstream import ModelInfo
from control_plane.scheduling.admission.leases import Lease
from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.admission.routing import choose_replica


class PendingRequest(QueuedRequest):
    """A request in a model's queue or in flight, whose owner says how it is sent and how it ends."""

    replica: Replica | None = None
    lease: Lease | None = None
    is_on_device = is_abandoned = is_guarded = False
    timer: TimerHandle | None = None

    def send(self, requests: Sequence[Self]) -> None:
        """Sends these, which have left the queue together. It is the first of them."""
        raise NotImplementedError

    def end(self, error: RequestError | None) -> None:
        raise NotImplementedError


class Placement:
    # The queue that it places for.
    waiter: Waiter

    def __init__(self, fleet: Fleet, leases: Leases | None, info: ModelInfo, pool: int) -> None:
        self.fleet, self._leases = fleet, leases
        self.shares_device = True
        # Where only the gateway makes batches, requests gather in it while a replica has so many calls.
        self.max_calls = 0
        self._model, self._pool = info.name, pool
        self._generates, self._streams, self._adjustable = info.generates, info.streams, bool(info.adjustable)

    def candidates(self, now: float, tried: Collection[Replica] = ()) -> list[Replica]:
        able = [one for one in self.fleet.replicas if one.takes(self._model, now) and one not in tried]
        own = [replica for replica in able if replica.pool == self._pool]
        return own or [replica for replica in able if replica.pool == SHARED]

    def has_other(self, tried: Collection[Replica]) -> bool:
        return bool(self.candidates(time.monotonic(), tried))

    def admits(self, replica: Replica, request: QueuedRequest, now: float) -> bool:
        load, share = replica.loads[self._model], 1.0
        if self._leases:
            lease = self._leases.of(replica, self._model, request.priority, self.waiter, now)
            if not lease.admits(request.priority, request.rows, load.limit_rows):
                return False
            share = lease.granted_rows / load.limit_rows
        if self.max_calls and len(load.calls) >= max(1, round(self.max_calls * share)):
            return False
        if self._is_guarded(replica) and not load.guard.admits(
            request, now, load.slots - load.rows, load.slots
        ):
            return False
        # An adjustable model is told to rest instead, which frees the device at once.
        if not self.shares_device or self._adjustable:
            return True
        return replica.device.admits(self._model, request, now, load.limit_rows if self._streams else 0)

    def free_rows(self, replica: Replica, now: float) -> int:
        """Of a model that does not preempt."""
        load = replica.loads[self._model]
        if self._leases:
            return self._leases.of(replica, self._model, 0, self.waiter, now).granted_rows - load.rows
        return load.limit_rows - load.rows

    def yields(self, request: QueuedRequest) -> bool:
        """To more urgent work of other models, on any replica."""
        return self.shares_device and any(
            replica.device.yields(self._model, request.priority, request.arrived_at)
            for replica in self.fleet.replicas
        )

    def place(self, request: PendingRequest, tried: Collection[Replica] = (), pinned: str = "") -> None:
        """For a request that goes whether or not any replica admits it."""
        now = time.monotonic()
        self.release(request, now, succeeded=False)
        if own := [replica for replica in self.fleet.replicas if replica.name == pinned]:
            replicas = [] if own[0].is_frozen else own
        else:
            replicas = self.candidates(now, tried) or self._last_resorts()
        if replicas:
            self.place_on(
                [one for one in replicas if self.admits(one, request, now)] or replicas, request, now
            )

    def place_on(self, replicas: list[Replica], request: PendingRequest, now: float) -> None:
        model, replica = self._model, replicas[0]
        if len(replicas) > 1:
            loads = [replica.loads[model] for replica in replicas]
            replica = replicas[choose_replica(loads, request, now, generates=self._generates)]
        request.replica, request.sent_at, request.is_on_device = replica, now, self.shares_device
        replica.loads[model].add(request, now)
        request.is_guarded = self._is_guarded(replica)
        if request.is_guarded:
            replica.loads[model].guard.sent(request, now)
        if self._leases:
            request.lease = self._leases.of(replica, model, request.priority, self.waiter, now)
            request.lease.sent(request.priority, request.rows)
        if self.shares_device:
            replica.device.sent(model, request, now)

    def heard(self, request: PendingRequest, now: float, *, is_first_token: bool) -> None:
        if replica := request.replica:
            replica.loads[self._model].answered(request, now)
            if is_first_token and request.is_on_device:
                replica.device.first_output(self._model, request)
            if is_first_token and request.is_guarded:
                replica.loads[self._model].guard.first_output(request, now)
            if self._model in replica.hung:
                del replica.hung[self._model]
                self.fleet.changed()

    def release(self, request: PendingRequest, now: float, *, succeeded: bool) -> None:
        if replica := request.replica:
            request.replica = None
            replica.loads[self._model].remove(request, now if request.is_abandoned else None)
            if request.is_guarded:
                replica.loads[self._model].guard.ended(request, now, succeeded=succeeded)
            if request.lease:
                request.lease.ended(request.priority, request.rows)
            if request.is_on_device:
                replica.device.ended(self._model, request, now, succeeded=succeeded)

    def _is_guarded(self, replica: Replica) -> bool:
        return self._generates and not ((info := replica.models.get(self._model)) and info.preempts)

    def _last_resorts(self) -> list[Replica]:
        """One that was ejected may be back before its next probe."""
        return [
            replica
            for replica in self.fleet.replicas
            if replica.pool in (self._pool, SHARED) and self._model in replica.loads and not replica.is_frozen
        ]
