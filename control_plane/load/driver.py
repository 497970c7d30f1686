"""Sends requests on schedule, whatever the server does, and times each from when it was due."""

import asyncio
import ctypes
import gc
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import aiohttp
import grpc

from control_plane.errors import HeadwayError
from control_plane.load.calls import Call, Connection, Outcome, UnaryCall, attempt, no_request
from control_plane.load.kserve_http import MAX_CONNECTIONS, HttpPool
from control_plane.triton.connection import Address

CONNECT_TIMEOUT_S = 10
_WATCH_S = 1.0
_RAMP_TICK_S, _RAMP_GROWTH = 0.005, 3
_LIBC = ctypes.CDLL(None, use_errno=True)
# A `struct itimerspec`: an interval, then the first expiry, each in seconds and nanoseconds.
_TimerSpec = ctypes.c_long * 4


@dataclass(frozen=True)
class Run:
    """The requests that fell due before the run ended. One that did not finish is among them."""

    outcomes: list[Outcome]
    seconds: float
    driver_cpu_s: float  # of its busiest process
    cut_short: bool
    went_silent: bool = False
    ended_at: float = 0.0  # on the clock of its outcomes

    @property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.finished]


def _always() -> bool:
    return True


async def _at_once() -> float:
    return time.perf_counter()


@dataclass(frozen=True)
class Server:
    address: str  # of KServe, or the URL of an OpenAI-compatible API
    # A run ends when requests are open, and nothing has been answered for this long.
    timeout_s: float = math.inf
    # Asked while the server is silent, so that a crash need not be waited out.
    is_alive: Callable[[], bool] = _always
    # How long open requests may go on when a run ends early, before they are cancelled.
    drain_s: float = 0.0
    # Past this, the server is hopelessly behind, and more requests would only use up memory.
    max_in_flight: int = 10_000
    speaks_http: bool = False  # KServe's, in place of gRPC
    # Opened before a run over HTTP, as a lasting client's would already be.
    warm_connections: int = 1
    max_connections: int = MAX_CONNECTIONS
    driver_processes: int = 1  # for the loops of `spread.py`
    # Awaited once connected. It returns the instant that a schedule counts from.
    starts_at: Callable[[], Awaitable[float]] = _at_once


async def open_loop(
    server: Server,
    at_s: Sequence[float],
    calls: Sequence[Call],
    *,
    limit_s: float,
    should_stop: Callable[[Outcome], bool] = lambda _: False,
    is_too_late: Callable[[Iterable[Outcome], float], bool] = lambda _open, _now: False,
) -> Run:
    """`should_stop` sees each request as it ends, and `is_too_late` the open ones, once a second.

    Whatever is unfinished at `limit_s` is cancelled.
    """

    async def send_all(sender: _Sender) -> None:
        looked_at = sender.started_at
        for offset_s, call in zip(at_s, calls, strict=True):
            await alarm.sleep_until(sender.started_at + offset_s)
            if (now := time.perf_counter()) > looked_at + _WATCH_S:
                if is_too_late(sender.open.values(), now):
                    return
                looked_at = now
            if call is no_request:
                continue
            if len(sender.open) >= server.max_in_flight:
                return
            sender.start(call, sender.started_at + offset_s)
            if len(sender.outcomes) % 64 == 0:
                await asyncio.sleep(0)  # a driver that is behind must still read its answers
        if sender.open:
            await asyncio.wait(sender.open)

    if server.speaks_http:
        for call in set(calls):
            assert isinstance(call, UnaryCall)
            _ = call.over_http  # now, so that the run has less to do
    async with _connected(server) as channel:
        with Alarm() as alarm:
            sender = _Sender(server, channel, should_stop, await server.starts_at())
            return await sender.run(send_all(sender), limit_s, len(calls))


async def closed_loop(
    server: Server, calls: Iterable[Call], callers: int, *, send_s: float, limit_s: float
) -> Run:
    """Each caller sends again when it is answered, for `send_s`. Its latencies say little of an SLA."""
    remaining = (call for call in calls if call is not no_request)

    async def caller(sender: _Sender) -> None:
        for call in remaining:
            outcome = await asyncio.shield(sender.start(call, time.perf_counter()))
            if outcome.error or time.perf_counter() - sender.started_at > send_s:
                return

    async def all_callers(sender: _Sender) -> None:
        await asyncio.gather(*(caller(sender) for _ in range(callers)))

    async with _connected(server) as channel:
        sender = _Sender(server, channel, lambda _: False, await server.starts_at())
        return await sender.run(all_callers(sender), limit_s, 0)


class Ramp(NamedTuple):
    """Callers multiply evenly over `send_s`, until one waits too long."""

    min_callers: int
    max_callers: int
    send_s: float
    max_wait_s: float


async def ramped_loop(server: Server, calls: Iterable[Call], ramp: Ramp, limit_s: float) -> tuple[Run, int]:
    """A closed loop. Also gives how many callers it reached."""
    first, last, send_s = ramp.min_callers, max(ramp.min_callers, ramp.max_callers), ramp.send_s
    remaining = (call for call in calls if call is not no_request)
    is_over, callers = asyncio.Event(), 0

    async def caller(sender: _Sender) -> None:
        for call in remaining:
            outcome = await asyncio.shield(sender.start(call, time.perf_counter()))
            now = time.perf_counter()
            waited_s = now - outcome.scheduled_at
            if outcome.error or waited_s > ramp.max_wait_s or now - sender.started_at > send_s:
                is_over.set()
            if is_over.is_set():
                return

    async def all_callers(sender: _Sender) -> None:
        nonlocal callers
        async with asyncio.TaskGroup() as group:
            while not is_over.is_set() and callers < last:
                grown = first * (last / first) ** ((time.perf_counter() - sender.started_at) / send_s)
                # Only answers show that the server can take more, and all that is sent must be waited for.
                answered = len(sender.outcomes) - len(sender.open)
                grown = max(callers, min(grown, _RAMP_GROWTH * (first + answered)))
                for _ in range(callers, callers := min(round(grown), last)):
                    group.create_task(caller(sender))
                await asyncio.sleep(_RAMP_TICK_S)

    async with _connected(server) as channel:
        sender = _Sender(server, channel, lambda _: False, await server.starts_at())
        return await sender.run(all_callers(sender), limit_s, 0), callers


class _Sender:
    def __init__(
        self, server: Server, channel: Connection, should_stop: Callable[[Outcome], bool], started_at: float
    ) -> None:
        self.outcomes: list[Outcome] = []
        self.open: dict[asyncio.Task[Outcome], Outcome] = {}
        self.started_at = self._answered_at = started_at
        self._server, self._channel, self._should_stop = server, channel, should_stop
        self._stop = asyncio.Event()

    def start(self, call: Call, scheduled_at: float) -> asyncio.Task[Outcome]:
        self.outcomes.append(outcome := Outcome(scheduled_at))
        task = asyncio.create_task(self._send(call, outcome))
        self.open[task] = outcome
        task.add_done_callback(self.open.pop)
        return task

    async def run(self, sending: Coroutine[Any, Any, None], limit_s: float, planned: int) -> Run:
        cpu_at_start_s = time.process_time()
        silence = asyncio.create_task(self._silence())
        watched = [asyncio.create_task(sending), asyncio.create_task(self._stop.wait()), silence]
        try:
            await asyncio.wait(watched, timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
            return Run(
                self.outcomes,
                time.perf_counter() - self.started_at,
                time.process_time() - cpu_at_start_s,
                cut_short=bool(self.open) or len(self.outcomes) < planned,
                went_silent=silence.done(),
                ended_at=time.perf_counter(),
            )
        finally:
            await _cancel(watched)
            if self.open and self._server.drain_s:
                await asyncio.wait(self.open, timeout=self._server.drain_s)
            await _cancel(list(self.open))

    async def _send(self, call: Call, outcome: Outcome) -> Outcome:
        """Each step of a sequence is a request, due when the one before has ended. Returns the last."""
        while True:
            outcome.sent_at = time.perf_counter()
            following = await attempt(call, self._channel, outcome)
            self._answered_at = max(self._answered_at, outcome.last_at)
            if self._should_stop(outcome):
                self._stop.set()
            if not following or not (task := asyncio.current_task()):
                return outcome
            call, outcome = following, Outcome(time.perf_counter())
            self.outcomes.append(outcome)
            self.open[task] = outcome

    async def _silence(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_S)
            gc.freeze()  # the outcomes so far, of which there may be very many
            if not (oldest := next(iter(self.open.values()), None)):
                continue
            silent_s = time.perf_counter() - max(self._answered_at, oldest.scheduled_at, oldest.last_at)
            if silent_s > self._server.timeout_s or (silent_s > _WATCH_S and not self._server.is_alive()):
                return


async def _cancel(tasks: Sequence[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, Exception):
            raise result


@asynccontextmanager
async def _connected(server: Server) -> AsyncIterator[Connection]:
    async with _connection(server) as connection:
        # A full collection of everything imported would stall sending for a tenth of a second.
        gc.freeze()
        try:
            yield connection
        finally:
            gc.unfreeze()


def _connection(server: Server) -> AbstractAsyncContextManager[Connection]:
    if server.speaks_http:
        return HttpPool(server.address, server.warm_connections, server.max_connections)
    is_url = "://" in server.address and not server.address.startswith("grpcs:")
    return _http_session(server.address) if is_url else _grpc_channel(server.address)


def _http_session(url: str) -> aiohttp.ClientSession:
    """With no limit on connections, which would close the loop."""
    return aiohttp.ClientSession(
        url.rstrip("/") + "/",
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
    )


@asynccontextmanager
async def _grpc_channel(address: str) -> AsyncIterator[grpc.aio.Channel]:
    async with Address.parse(address).channel() as channel:
        try:
            await asyncio.wait_for(channel.channel_ready(), CONNECT_TIMEOUT_S)
        except TimeoutError:
            raise HeadwayError(f"no server answers at {address}") from None
        yield channel


class Alarm:
    """Wakes a task on time. An event loop's timers count whole milliseconds, which latencies would show.

    It is a Linux timerfd, which Python wraps only from 3.13.
    """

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
