"""A sequence's requests may come to any worker, so the primary keeps their order and their replica."""

import contextlib
import itertools
from collections.abc import AsyncIterator

from control_plane.gateway.errors import Cancelled
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.sequences import Sequences, SequenceState
from control_plane.gateway.requests.request import SequenceStep
from control_plane.gateway.workers.channel import Channel

_next_number = itertools.count().__next__


class RemoteSequences(Sequences):
    """In a worker."""

    def __init__(self, channel: Channel, holder: str) -> None:
        self._channel, self._holder = channel, holder

    @contextlib.asynccontextmanager
    async def turn(
        self, step: SequenceStep, tenant: str, size_bytes: int, idle_s: float
    ) -> AsyncIterator[SequenceState]:
        number, state, succeeded = _next_number(), SequenceState(tenant), False
        try:
            state.replica = await self._channel.call(
                "begin_turn", number, self._holder, step, tenant, size_bytes, idle_s
            )
            yield state
            succeeded = True
        finally:
            self._channel.notify("end_turn", number, state.replica, succeeded)


class Turns:
    """In the primary, those that one worker holds."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._held: dict[int, tuple[contextlib.AsyncExitStack, SequenceState]] = {}

    async def begin(
        self, number: int, holder: str, step: SequenceStep, tenant: str, size_bytes: int, idle_s: float
    ) -> str:
        stack, sequences = contextlib.AsyncExitStack(), self._catalog.sequences(holder)
        state = await stack.enter_async_context(sequences.turn(step, tenant, size_bytes, idle_s))
        self._held[number] = stack, state
        return state.replica

    async def end(self, number: int, replica: str, succeeded: bool) -> None:
        if number not in self._held:
            return
        stack, state = self._held.pop(number)
        state.replica = replica or state.replica
        with contextlib.suppress(Cancelled):
            async with stack:
                if not succeeded:
                    raise Cancelled("the request failed")

    async def end_all(self) -> None:
        for number in list(self._held):
            await self.end(number, "", False)
