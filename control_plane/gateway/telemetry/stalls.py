"""When the event loop was held up, so that the time is not put down to Triton."""

import asyncio
import math
import time

_TICK_S = 0.01
# An event loop's timers count whole milliseconds.
_MIN_STALL_S = 0.002


class Stalls:
    def __init__(self) -> None:
        self._due_at, self._total_s = math.inf, 0.0

    async def keep_watching(self) -> None:
        while True:
            self._due_at = time.monotonic() + _TICK_S
            await asyncio.sleep(_TICK_S)
            self._total_s = self.total_s(time.monotonic())

    def total_s(self, now: float) -> float:
        """For which the loop has stalled so far. An answer may be read before the late tick is."""
        late_s = now - self._due_at
        return self._total_s + late_s if late_s > _MIN_STALL_S else self._total_s
