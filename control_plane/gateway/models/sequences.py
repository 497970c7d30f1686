"""Keeps each sequence of a stateful model in order, and to the tenant that began it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from control_plane.gateway.errors import Forbidden, QueueFull
from control_plane.gateway.requests.request import SequenceStep

MAX_SEQUENCES = 100_000
MAX_PENDING_BYTES = 128_000_000


@dataclass
class SequenceState:
    tenant: str
    order: asyncio.Lock = field(default_factory=asyncio.Lock)
    pending: int = 0
    expires_at: float = 0.0
    replica: str = ""  # which holds its state


class Sequences:
    def __init__(self) -> None:
        self._live: OrderedDict[float | str, SequenceState] = OrderedDict()
        self._pending_bytes = 0

    @asynccontextmanager
    async def turn(
        self, step: SequenceStep, tenant: str, size_bytes: int, idle_s: float
    ) -> AsyncIterator[SequenceState]:
        """Held until the request is answered, since separate calls to Triton may overtake each other."""
        self._forget_expired()
        sequence = self._live.setdefault(step.identity, SequenceState(tenant))
        if sequence.tenant != tenant:
            if sequence.pending or sequence.expires_at > time.monotonic():
                raise Forbidden("that sequence_id is in use by another tenant: choose another")
            sequence.tenant = tenant
        if self._pending_bytes and self._pending_bytes + size_bytes > MAX_PENDING_BYTES:
            raise QueueFull(
                "the model is overloaded: its queue of sequence requests is full", retry_after_s=1
            )
        sequence.pending += 1
        self._pending_bytes += size_bytes
        ended = False
        try:
            async with sequence.order:
                yield sequence
                ended = step.ends
        finally:
            sequence.pending -= 1
            self._pending_bytes -= size_bytes
            # Triton forgets a sequence some time after its idle limit.
            sequence.expires_at = 0.0 if ended else time.monotonic() + 2 * idle_s
            self._live.move_to_end(step.identity, last=not ended)

    def _forget_expired(self) -> None:
        while self._live:
            identity, oldest = next(iter(self._live.items()))
            if oldest.pending or (oldest.expires_at > time.monotonic() and len(self._live) < MAX_SEQUENCES):
                return
            del self._live[identity]
