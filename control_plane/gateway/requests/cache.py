"""Answers to deterministic requests: those that are done, and those still on their way."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from control_plane.gateway.requests.execution import Execution
from control_plane.spec.gateway import CacheSettings

# About what an entry and each of its responses take in memory beyond their payload.
_ENTRY_BYTES = 1000
_CHUNK_BYTES = 1000


class CacheKey(NamedTuple):
    tenant: str
    model: str
    load: int  # this gateway's count
    fingerprint: str  # of the config, which other gateways know it by
    digest: bytes


@dataclass(frozen=True, slots=True)
class _Entry:
    execution: Execution
    expires_at: float
    size_bytes: int


class Cache:
    def __init__(self, settings: CacheSettings) -> None:
        self.size_bytes = 0
        self.settings, self.max_bytes = settings, settings.max_size
        self._ttl_s = settings.ttl
        self._entries: OrderedDict[CacheKey, _Entry] = OrderedDict()  # least recently used first
        self._in_flight: dict[CacheKey, Execution] = {}

    def find(self, key: CacheKey, now: float) -> Execution | None:
        if entry := self._entries.get(key):
            if entry.expires_at > now:
                self._entries.move_to_end(key)
                return entry.execution
            self._drop(key)
        return None

    def find_in_flight(self, key: CacheKey, sla: str) -> Execution | None:
        execution = self._in_flight.get(key)
        # Joining another class's request would mean its wait, or its refusal.
        if execution and not execution.ended and execution.history is not None and execution.sla == sla:
            return execution
        return None

    def begin(self, key: CacheKey, execution: Execution) -> None:
        self._in_flight[key] = execution

    def end(self, key: CacheKey, execution: Execution, keep: bool, now: float) -> None:
        # An answer that was on its way during a `clear` is not kept either.
        if self._in_flight.get(key) is not execution:
            return
        del self._in_flight[key]
        if not keep or execution.history is None:
            return
        size_bytes = _ENTRY_BYTES + execution.size_bytes + _CHUNK_BYTES * len(execution.history)
        if size_bytes > self.max_bytes:
            return
        self._drop(key)
        self._entries[key] = _Entry(execution, now + self._ttl_s, size_bytes)
        self.size_bytes += size_bytes
        while self.size_bytes > self.max_bytes:
            self._drop(next(iter(self._entries)))

    def forget_answers(self) -> None:
        self._entries.clear()
        self.size_bytes = 0

    def clear(self, model: str | None, tenant: str | None) -> int:
        def matches(key: CacheKey) -> bool:
            return model in (None, key.model) and tenant in (None, key.tenant)

        self._in_flight = {key: execution for key, execution in self._in_flight.items() if not matches(key)}
        keys = list(filter(matches, self._entries))
        for key in keys:
            self._drop(key)
        return len(keys)

    def _drop(self, key: CacheKey) -> None:
        if entry := self._entries.pop(key, None):
            self.size_bytes -= entry.size_bytes
