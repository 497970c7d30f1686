"""Puts the requests that leave one model's queue onto replicas, and keeps their books there."""

import time
from collections.abc import Collection

from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.model_info import ModelInfo
from control_plane.gateway.upstreams.replica import SHARED, Replica
from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.admission.routing import choose_replica


class Placement:
    def __init__(self, fleet: Fleet, info: ModelInfo, pool: int) -> None:
        self.shares_device = True
        self._fleet, self._info, self._pool = fleet, info, pool
        self._model = info.name
        self._placed: dict[QueuedRequest, Replica] = {}
        self._on_device: set[QueuedRequest] = set()

    def replica_of(self, ticket: QueuedRequest) -> Replica | None:
        return self._placed.get(ticket)

    def admits(self, ticket: QueuedRequest) -> bool:
        now = time.monotonic()
        replicas = self._candidates(now)
        # With no replica at all it must go on, to be told so.
        return not replicas or any(self._device_admits(each, ticket, now) for each in replicas)

    def has_other(self, tried: Collection[Replica]) -> bool:
        return bool(self._candidates(time.monotonic(), tried))

    def place(
        self, ticket: QueuedRequest, tried: Collection[Replica] = (), pinned: Replica | None = None
    ) -> None:
        now, model = time.monotonic(), self._model
        self.release(ticket, succeeded=False)
        if pinned and pinned in self._fleet.replicas:
            replicas = [] if pinned.is_frozen else [pinned]
        else:
            replicas = self._candidates(now, tried) or self._last_resorts()
        if len(replicas) > 1:
            replicas = [each for each in replicas if self._device_admits(each, ticket, now)] or replicas
        if not replicas:
            return
        index = choose_replica(
            [each.loads[model] for each in replicas], ticket, now, generates=self._info.is_llm
        )
        self._placed[ticket] = replica = replicas[index]
        ticket.sent_at = now
        replica.loads[model].add(ticket, now)
        if self.shares_device:
            self._on_device.add(ticket)
            replica.device.sent(model, ticket, now)

    def heard(self, ticket: QueuedRequest, now: float, *, is_first_token: bool = False) -> None:
        replica = self._placed[ticket]
        replica.loads[self._model].answered(ticket, now)
        if is_first_token and ticket in self._on_device:
            replica.device.first_output(self._model, ticket)
        if replica.hung.pop(self._model, None):
            self._fleet.changed()

    def release(self, ticket: QueuedRequest, *, succeeded: bool) -> None:
        if replica := self._placed.pop(ticket, None):
            replica.loads[self._model].remove(ticket)
            if ticket in self._on_device:
                self._on_device.remove(ticket)
                replica.device.ended(self._model, ticket, time.monotonic(), succeeded=succeeded)

    def _candidates(self, now: float, tried: Collection[Replica] = ()) -> list[Replica]:
        able = [each for each in self._fleet.replicas if each.takes(self._model, now) and each not in tried]
        own = [each for each in able if each.pool == self._pool]
        return own or [each for each in able if each.pool == SHARED]

    def _last_resorts(self) -> list[Replica]:
        """One that was ejected may be back before its next probe."""
        return [
            each
            for each in self._fleet.replicas
            if each.pool in (self._pool, SHARED) and self._model in each.loads and not each.is_frozen
        ]

    def _device_admits(self, replica: Replica, ticket: QueuedRequest, now: float) -> bool:
        # Headway's own LLM is told to rest instead, which frees the device at once.
        if not self.shares_device or self._info.is_own_decoder:
            return True
        stream_rows = replica.loads[self._model].limit_rows if self._info.decoupled else 0
        return replica.device.admits(self._model, ticket, now, stream_rows)
