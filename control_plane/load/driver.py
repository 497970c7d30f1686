"""Sends requests on schedule, whatever the server does, and times each from when it was due."""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc

from control_plane.errors import HeadwayError
from control_plane.load.calls import Call, Outcome
from control_plane.triton.server import CHANNEL_OPTIONS

CONNECT_TIMEOUT_S = 10
# Past this, the server is hopelessly behind, and more requests would only use up memory.
MAX_IN_FLIGHT = 10_000


@dataclass(frozen=True)
class Run:
    """The requests that fell due before the run ended. One that did not finish is among them."""

    outcomes: list[Outcome]
    seconds: float
    driver_cpu_s: float
    cut_short: bool


async def open_loop(
    address: str,
    at_s: Sequence[float],
    calls: Sequence[Call],
    *,
    limit_s: float,
    should_stop: Callable[[Outcome], bool] = lambda _: False,
) -> Run:
    """`should_stop` sees each request as it ends. Whatever is unfinished at `limit_s` is cancelled."""
    outcomes: list[Outcome] = []
    in_flight: set[asyncio.Task[None]] = set()
    stop = asyncio.Event()

    async def send(call: Call, outcome: Outcome) -> None:
        await _send(channel, call, outcome)
        if should_stop(outcome):
            stop.set()

    async def send_all() -> None:
        for offset_s, call in zip(at_s, calls, strict=True):
            outcome = Outcome(started_at + offset_s)
            # The loop's timers count whole milliseconds, and may fire early.
            while (wait_s := outcome.scheduled_at - time.perf_counter()) > 0:
                await asyncio.sleep(max(wait_s, 0.001))
            if len(in_flight) >= MAX_IN_FLIGHT:
                return
            outcomes.append(outcome)
            task = asyncio.create_task(send(call, outcome))
            in_flight.add(task)
            task.add_done_callback(in_flight.discard)
            if len(outcomes) % 64 == 0:
                await asyncio.sleep(0)  # a driver that is behind must still read its answers
        if in_flight:
            await asyncio.wait(in_flight)

    async with _connected(address) as channel:
        started_at, cpu_at_start_s = time.perf_counter(), time.process_time()
        watched = [asyncio.create_task(send_all()), asyncio.create_task(stop.wait())]
        try:
            await asyncio.wait(watched, timeout=limit_s, return_when=asyncio.FIRST_COMPLETED)
            cut_short = bool(in_flight) or len(outcomes) < len(calls)
            return Run(
                outcomes, time.perf_counter() - started_at, time.process_time() - cpu_at_start_s, cut_short
            )
        finally:
            await _cancel([*watched, *in_flight])


async def closed_loop(
    address: str, calls: Iterable[Call], callers: int, *, send_s: float, limit_s: float
) -> Run:
    """Each caller sends again when it is answered, for `send_s`. This measures cost, never latency."""
    outcomes: list[Outcome] = []
    remaining = iter(calls)

    async def caller() -> None:
        for call in remaining:
            outcomes.append(outcome := Outcome(time.perf_counter()))
            await _send(channel, call, outcome)
            if outcome.error or time.perf_counter() - started_at > send_s:
                return

    async with _connected(address) as channel:
        started_at, cpu_at_start_s = time.perf_counter(), time.process_time()
        tasks = [asyncio.create_task(caller()) for _ in range(callers)]
        try:
            _, late = await asyncio.wait(tasks, timeout=limit_s)
            return Run(
                outcomes, time.perf_counter() - started_at, time.process_time() - cpu_at_start_s, bool(late)
            )
        finally:
            await _cancel(tasks)


async def _send(channel: grpc.aio.Channel, call: Call, outcome: Outcome) -> None:
    outcome.sent_at = time.perf_counter()
    try:
        await call(channel, outcome)
    except grpc.aio.AioRpcError as error:
        outcome.error = f"{error.code().name}: {error.details()}"


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    for result in await asyncio.gather(*tasks, return_exceptions=True):
        if isinstance(result, Exception):
            raise result


@asynccontextmanager
async def _connected(address: str) -> AsyncIterator[grpc.aio.Channel]:
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        try:
            await asyncio.wait_for(channel.channel_ready(), CONNECT_TIMEOUT_S)
        except TimeoutError:
            raise HeadwayError(f"no server answers at {address}") from None
        # A full collection of everything imported would stall sending for a tenth of a second.
        gc.freeze()
        try:
            yield channel
        finally:
            gc.unfreeze()
