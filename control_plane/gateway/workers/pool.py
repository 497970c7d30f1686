"""The primary's workers: started, kept in step, replaced when they die or freeze, and stopped."""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import psutil

from control_plane.errors import HeadwayError
from control_plane.gateway.errors import frames_of
from control_plane.gateway.gateway import Gateway, Peers
from control_plane.gateway.workers import reports
from control_plane.gateway.workers.channel import Channel, Disconnected, Handlers
from control_plane.gateway.workers.shared_memory import Posts, QuotaTable
from control_plane.gateway.workers.turns import Turns
from control_plane.gateway.workers.worker import Setup
from control_plane.processes import PYTHON, Child
from control_plane.spec.gateway import GatewayConfig

_REPORT_S = 0.1
# With many tenants, counts are much to send. A scrape asks for them at once.
_SERIES_S = 1.0
_SYNC_TIMEOUT_S, _STOP_S, _MAX_PAUSE_S = 10.0, 10.0, 30.0
# A shorter `hang_timeout` is meant for models, and a busy machine can hold a process up for that long.
_MIN_FROZEN_S = 10.0
_SAME_EVENT_S = 5.0
_log = logging.getLogger(__name__)


class _Process:
    """One life of a worker."""

    def __init__(self, child: Child, channel: Channel, config: GatewayConfig) -> None:
        self.child, self.channel, self.config = child, channel, config
        self.report: reports.Report | None = None
        self.directing = asyncio.Lock()


class Pool(Peers):
    def __init__(self, gateway: Gateway, count: int, setup: Callable[..., Setup]) -> None:
        """`setup` is given what is not the same for all the workers' lives."""
        self._gateway, self._count, self._setup = gateway, count, setup
        self._posts, self._quotas = Posts(count), QuotaTable(count)
        self._serving: dict[int, _Process] = {}
        self._slots: list[asyncio.Task[None]] = []
        self._is_stopping = False
        gateway.fleet.hang_finder = None
        gateway.metrics.gauge("workers", "Worker processes that are serving", lambda: len(self._serving))
        repeats = _Repeats()
        for handler in logging.getLogger("control_plane").handlers:
            handler.addFilter(repeats)

    async def start(self) -> None:
        """Returns when all serve."""
        started = [asyncio.get_running_loop().create_future() for _ in range(self._count)]
        self._slots = [asyncio.create_task(self._keep_filled(*pair)) for pair in enumerate(started)]
        await asyncio.gather(*started)

    async def close(self) -> None:
        self._is_stopping = True
        # Even after a second signal, what they have served is counted and recorded.
        await self._ask_all("drain", 0)
        await self.sync()
        for slot in self._slots:
            slot.cancel()
        await asyncio.gather(*self._slots, return_exceptions=True)

    async def drain(self, timeout_s: float) -> None:
        self._is_stopping = True
        await self._ask_all("drain", timeout_s)

    async def sync(self) -> None:
        asked = (self._take_report(one, with_series=True) for one in self._serving.values())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SYNC_TIMEOUT_S):
                # A report that is given up on would be lost.
                await asyncio.shield(asyncio.gather(*asked, return_exceptions=True))

    async def reloaded(self, name: str) -> None:
        await asyncio.gather(*map(self._direct, self._serving.values()), return_exceptions=True)
        await self._ask_all("forget", name)
        await self.sync()

    async def clear_cache(self, model: str | None, tenant: str | None) -> int:
        return sum(await self._ask_all("clear_cache", model, tenant))

    async def _ask_all(self, method: str, *arguments: object) -> list[Any]:
        """One that dies meanwhile is left out, since its successor starts afresh."""
        calls = (process.channel.call(method, *arguments) for process in self._serving.values())
        answers = await asyncio.gather(*calls, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]

    async def _keep_filled(self, number: int, started: asyncio.Future[None]) -> None:
        pause_s = 0.0
        while not self._is_stopping:
            began_at = time.monotonic()
            try:
                ending = await self._live(number, started)
            except Exception as error:
                ending = f"failed: {error if isinstance(error, HeadwayError) else frames_of(error)}"
            if not started.done():
                started.set_exception(HeadwayError(f"a worker {ending}"))
                return
            _log.warning(
                "worker %d %s%s", number + 1, ending, "" if self._is_stopping else "; starting another"
            )
            has_lasted = time.monotonic() - began_at > _MAX_PAUSE_S
            await asyncio.sleep(pause_s := 0.1 if has_lasted else min(2 * pause_s + 0.1, _MAX_PAUSE_S))

    async def _live(self, number: int, started: asyncio.Future[None]) -> str:
        """Returns how it ended."""
        gateway, (own_end, its_end) = self._gateway, socket.socketpair()
        with its_end:
            # In the gateway's session, since the kernel may share cores between sessions.
            child = Child([*PYTHON, "-m", __package__], stdin=its_end, process_group=0)
        process, turns = _Process(child, await Channel.over(own_end), self._config()), Turns(gateway.catalog)
        handlers: Handlers = {
            "begin_turn": turns.begin,
            "end_turn": turns.end,
            "reloaded": gateway.reloaded,
            "log": functools.partial(_log_for, number),
        }
        serving = asyncio.create_task(process.channel.serve(handlers))
        is_frozen = False
        try:
            setup = self._setup(number=number, config=process.config, posts=self._posts, quotas=self._quotas)
            backend = replace(setup.backend, addresses=tuple(gateway.fleet.named))
            await process.channel.call("start", replace(setup, backend=backend))
            self._serving[number] = process
            with contextlib.suppress(psutil.Error):
                gateway.metrics.worker_ids[number] = child.program().pid
            if not started.done():
                started.set_result(None)
            await self._keep_in_step(process)
        except Disconnected:
            pass
        except TimeoutError:
            is_frozen = True
            child.kill()
        finally:
            self._serving.pop(number, None)
            gateway.metrics.worker_ids.pop(number, None)
            process.channel.close()
            await _wait_for_end(child)
            serving.cancel()
            await turns.end_all()
            self._posts.forget(number)
            self._quotas.forget(number)
            self._sum_up()
        with child:
            return "is frozen" if is_frozen else child.ending()

    async def _keep_in_step(self, process: _Process) -> None:
        series_at, directing = time.monotonic(), asyncio.create_task(self._direct(process))
        try:
            while True:
                # Following may take long, as when Triton has moved. Reports go on meanwhile.
                if directing.done():
                    directing.result()
                    directing = asyncio.create_task(self._direct(process))
                if with_series := time.monotonic() - series_at > _SERIES_S:
                    series_at = time.monotonic()
                frozen_s = max(self._gateway.settings.file.limits.hang_timeout, _MIN_FROZEN_S)
                async with asyncio.timeout(frozen_s):
                    await self._take_report(process, with_series=with_series)
                await asyncio.sleep(_REPORT_S)
        finally:
            directing.cancel()
            await asyncio.gather(directing, return_exceptions=True)

    async def _direct(self, process: _Process) -> None:
        async with process.directing:
            others = [
                other.report for other in self._serving.values() if other is not process and other.report
            ]
            directions = reports.make_directions(self._gateway, others)
            if process.config is not self._gateway.settings.config:
                process.config = self._config()
                directions.config, directions.quota_rows = process.config, self._quotas.rows
            await process.channel.call("follow", directions)

    async def _take_report(self, process: _Process, *, with_series: bool) -> None:
        process.report = await process.channel.call("report", with_series)
        reports.count_in(self._gateway, process.report)
        self._sum_up()

    def _sum_up(self) -> None:
        reports.sum_up(self._gateway, [one.report for one in self._serving.values() if one.report])

    def _config(self) -> GatewayConfig:
        """The one in force, once each of its tenants has a row for its quota."""
        config, rows = self._gateway.settings.config, self._quotas.rows
        for tenant in config.file.tenants:
            rows.setdefault(tenant, len(rows))
        return config


async def _wait_for_end(child: Child) -> None:
    """A worker ends by itself once its channel is closed, when its clients have read their answers."""
    ends_at = time.monotonic() + _STOP_S
    while child.poll() is None:
        if time.monotonic() > ends_at:
            child.kill()
        await asyncio.sleep(0.02)


async def _log_for(number: int, level: int, message: str) -> None:
    _log.log(level, "%s", message, extra={"worker": number})


class _Repeats(logging.Filter):
    """Every process notices a replica's troubles, and one line is enough."""

    def __init__(self) -> None:
        self._said: dict[str, tuple[float, int | None]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        now, message, worker = time.monotonic(), record.getMessage(), getattr(record, "worker", None)
        self._said = {text: by for text, by in self._said.items() if now - by[0] < _SAME_EVENT_S}
        return self._said.setdefault(message, (now, worker))[1] == worker
