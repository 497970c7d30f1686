"""Wakes a task on time. An event loop's timers count whole milliseconds, which latencies would show."""

import asyncio
import ctypes
import os
import time
from typing import Self

_LIBC = ctypes.CDLL(None, use_errno=True)
# A `struct itimerspec`: an interval, then the first expiry, each in seconds and nanoseconds.
_TimerSpec = ctypes.c_long * 4


class Alarm:
    """A Linux timerfd, which Python wraps only from 3.13."""

    def __enter__(self) -> Self:
        self._timer = _LIBC.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._timer < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._rung = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._timer, self._ring)
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.remove_reader(self._timer)
        os.close(self._timer)

    async def sleep_until(self, instant: float) -> None:
        """On the `time.perf_counter` clock."""
        while (wait_ns := round((instant - time.perf_counter()) * 1e9)) >= 0:
            self._rung.clear()
            _LIBC.timerfd_settime(self._timer, 0, _TimerSpec(0, 0, *divmod(wait_ns + 1, 10**9)), None)
            await self._rung.wait()

    def _ring(self) -> None:
        os.read(self._timer, 8)
        self._rung.set()
