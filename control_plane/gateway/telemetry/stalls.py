"""When the event loop was held up, so that the time is not put down to Triton."""

import asyncio
import math
import time
from collections import deque

_TICK_S = 0.01
# An event loop's timers count whole milliseconds.
_MIN_STALL_S = 0.002
_STALLS_KEPT = 16


class Stalls:
    def __init__(self) -> None:
        self._due_at = math.inf
        self._recent: deque[tuple[float, float]] = deque(maxlen=_STALLS_KEPT)  # from and to, the newest first

    async def keep_watching(self) -> None:
        while True:
            self._due_at = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            if (now := time.monotonic()) > self._due_at + _MIN_STALL_S:
                self._recent.appendleft((self._due_at, now))

    def between(self, since: float, until: float) -> float:
        """The seconds for which the loop stalled. An answer may be read before the late tick is."""
        seconds = until - max(since, self._due_at) if until > self._due_at + _MIN_STALL_S else 0.0
        for began_at, ended_at in self._recent:
            if ended_at < since:
                break
            if began_at < until:
                seconds += min(until, ended_at) - max(since, began_at)
        return seconds
