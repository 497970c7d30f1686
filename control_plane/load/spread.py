"""Spreads one run over several processes, for a rate that one cannot send. They share a clock."""

import asyncio
import itertools
import math
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from control_plane.errors import HeadwayError
from control_plane.files import write_atomically
from control_plane.load.calls import Call, Outcome
from control_plane.load.driver import Run, Server, closed_loop, open_loop
from control_plane.processes import Worker, WorkerDied

_REPORT_S, _POLL_S = 0.1, 0.005
# Time for every process to learn when the run starts.
_NOTICE_S = 0.05
_CONNECTED, _ENDED, _OPEN = "connected", "ended", "open"


async def spread_open_loop(
    server: Server,
    at_s: Sequence[float],
    calls: Sequence[Call],
    *,
    limit_s: float,
    should_stop: Callable[[Outcome], bool] = lambda _: False,
    is_too_late: Callable[[Iterable[Outcome], float], bool] = lambda _open, _now: False,
) -> Run:
    """`open_loop` in the server's `driver_processes`, which take the requests in turn."""
    if (count := server.driver_processes) == 1:
        return await open_loop(
            server, at_s, calls, limit_s=limit_s, should_stop=should_stop, is_too_late=is_too_late
        )
    shares = [partial(_open_share, at_s[own::count], calls[own::count], limit_s) for own in range(count)]
    return await _Coordinator(server, should_stop, is_too_late).run(shares)


async def spread_closed_loop(
    server: Server, calls: Sequence[Call], callers: int, *, send_s: float, limit_s: float
) -> Run:
    """`closed_loop` in the server's `driver_processes`. The calls repeat."""
    if (count := min(server.driver_processes, callers)) == 1:
        return await closed_loop(server, itertools.cycle(calls), callers, send_s=send_s, limit_s=limit_s)
    shares = [
        partial(_closed_share, calls, len(range(own, callers, count)), send_s, limit_s)
        for own in range(count)
    ]
    return await _Coordinator(server, lambda _: False, lambda _open, _now: False).run(shares)


class _Link:
    """A process's end. It reports by events, and since those go one way, it is told things by files."""

    def __init__(self, folder: Path, send: Callable[[Any], None]) -> None:
        self._folder, self._send = folder, send
        self._ended: list[Outcome] = []
        self._reported_at = 0.0

    async def starts_at(self) -> float:
        self._send((_CONNECTED, []))
        while not (path := self._folder / "start").exists():
            await asyncio.sleep(_POLL_S)
        await asyncio.sleep((instant := float(path.read_text())) - time.perf_counter())
        return instant

    def should_stop(self, outcome: Outcome) -> bool:
        self._ended.append(outcome)
        if (now := time.perf_counter()) < self._reported_at + _REPORT_S:
            return False
        self._reported_at, ended, self._ended = now, self._ended, []
        return self._report(_ENDED, ended)

    def is_too_late(self, waiting: Iterable[Outcome], now: float) -> bool:
        return self._report(_OPEN, waiting)

    def _report(self, kind: str, outcomes: Iterable[Outcome]) -> bool:
        # Tuples, since to pickle the objects would hold up the sending.
        self._send((kind, [outcome.as_tuple() for outcome in outcomes]))
        return (self._folder / "stop").exists()


_Share = Callable[[Server, _Link], Awaitable[Run]]


async def _open_share(
    at_s: Sequence[float], calls: Sequence[Call], limit_s: float, server: Server, link: _Link
) -> Run:
    return await open_loop(
        server, at_s, calls, limit_s=limit_s, should_stop=link.should_stop, is_too_late=link.is_too_late
    )


async def _closed_share(
    calls: Sequence[Call], callers: int, send_s: float, limit_s: float, server: Server, _: _Link
) -> Run:
    return await closed_loop(server, itertools.cycle(calls), callers, send_s=send_s, limit_s=limit_s)


def _work(share: _Share, server: Server, folder: Path, send: Callable[[Any], None]) -> Run:
    link = _Link(folder, send)

    async def run() -> Run:
        return await share(replace(server, starts_at=link.starts_at), link)

    return uvloop.run(run())


class _Coordinator:
    """It sends nothing itself, and judges the requests of all the processes together."""

    def __init__(
        self,
        server: Server,
        should_stop: Callable[[Outcome], bool],
        is_too_late: Callable[[Iterable[Outcome], float], bool],
    ) -> None:
        self._server, self._should_stop, self._is_too_late = server, should_stop, is_too_late
        self._unconnected = 0

    async def run(self, shares: Sequence[_Share]) -> Run:
        self._unconnected = count = len(shares)
        server = replace(
            self._server,
            # A crash fails their requests at once, since their connections close.
            is_alive=Server.is_alive,
            warm_connections=math.ceil(self._server.warm_connections / count),
            max_connections=max(1, self._server.max_connections // count),
            max_in_flight=math.ceil(self._server.max_in_flight / count),
        )
        with ExitStack() as stack:
            self._folder = Path(tempfile.mkdtemp(prefix="headway-driver-"))
            workers = [stack.enter_context(Worker(scratch=self._folder)) for _ in shares]
            tasks = [
                asyncio.create_task(self._call(worker, partial(_work, share, server, self._folder)))
                for worker, share in zip(workers, shares, strict=True)
            ]
            try:
                return _joined(await asyncio.gather(*tasks))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _call(self, worker: Worker, function: Callable[..., Run]) -> Run:
        try:
            run: Run = await worker.call(function, self._hear)
        except WorkerDied as error:
            raise HeadwayError(f"a process of the load driver {error}") from None
        if run.cut_short:
            self._stop()
        return run

    def _hear(self, event: tuple[str, list[tuple[Any, ...]]]) -> None:
        kind, outcomes = event[0], [Outcome(*fields) for fields in event[1]]
        if kind == _CONNECTED:
            self._unconnected -= 1
            if not self._unconnected:
                write_atomically(self._folder / "start", repr(time.perf_counter() + _NOTICE_S))
        elif kind == _ENDED:
            if sum(map(self._should_stop, outcomes)):
                self._stop()
        # The processes take the requests in turn, so one's open requests stand for those of each.
        elif self._is_too_late(outcomes * self._server.driver_processes, time.perf_counter()):
            self._stop()

    def _stop(self) -> None:
        (self._folder / "stop").touch()


def _joined(runs: Sequence[Run]) -> Run:
    outcomes = sorted(itertools.chain(*(run.outcomes for run in runs)), key=lambda own: own.scheduled_at)
    return Run(
        outcomes,
        max(run.seconds for run in runs),
        max(run.driver_cpu_s for run in runs),
        any(run.cut_short for run in runs),
        any(run.went_silent for run in runs),
        max(run.ended_at for run in runs),
    )
