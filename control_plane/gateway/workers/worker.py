"""A worker: a whole gateway on the shared ports, which the primary starts, directs and stops."""

import asyncio
import contextlib
import functools
import logging
import os
import socket
from dataclasses import dataclass

import uvloop

from control_plane.gateway import running
from control_plane.gateway.batches.routes import serving_batches
from control_plane.gateway.frontends.listening import open_ports
from control_plane.gateway.gateway import Backend, Gateway, Peers
from control_plane.gateway.models.sequences import Sequences
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.telemetry.recorder import Row
from control_plane.gateway.tls import ServerTls
from control_plane.gateway.workers import reports
from control_plane.gateway.workers.channel import Channel
from control_plane.gateway.workers.relay import PrimaryPorts, Relay
from control_plane.gateway.workers.shared_memory import Posts, QuotaTable, SharedQuota
from control_plane.gateway.workers.turns import RemoteSequences
from control_plane.spec.gateway import GatewayConfig
from control_plane.triton.server.host import listen


@dataclass(frozen=True)
class Setup:
    number: int
    config: GatewayConfig
    backend: Backend
    host: str
    http_port: int
    grpc_port: int
    tls: ServerTls | None
    records_trace: bool
    primary: PrimaryPorts
    posts: Posts
    quotas: QuotaTable


class _Worker(Peers):
    def __init__(self, channel: Channel, stack: contextlib.AsyncExitStack) -> None:
        self._channel, self._stack = channel, stack
        self._trace_rows: list[Row] = []

    # What its gateway asks of the other processes.

    def sequences(self, holder: str) -> Sequences:
        return RemoteSequences(self._channel, holder)

    async def reloaded(self, name: str) -> None:
        await self._channel.call("reloaded", name)

    # What the primary asks of it.

    async def start(self, setup: Setup) -> None:
        stack, self._quotas, self.board = self._stack, setup.quotas, setup.posts.board(setup.number)
        new_quota = functools.partial(SharedQuota, setup.quotas, setup.number)
        settings = LiveSettings(setup.config, None, lambda: setup.config, new_quota)
        record = self._trace_rows.append if setup.records_trace else None
        gateway = self._gateway = Gateway(settings, setup.backend, record, self)
        stack.push_async_callback(gateway.close)
        await gateway.start()
        stack.push_async_callback((relay := Relay(setup.primary)).close)
        http = stack.enter_context(listen(setup.host, setup.http_port, "--http-port", is_shared=True))
        running.start_tasks(gateway.background_tasks(), stack)
        batches = await stack.enter_async_context(serving_batches(gateway))
        await open_ports(gateway, relay, batches, http, setup.host, setup.grpc_port, setup.tls, stack)

    async def follow(self, directions: reports.Directions) -> None:
        self._quotas.rows = directions.quota_rows or self._quotas.rows
        await reports.follow(self._gateway, directions)

    async def report(self, with_series: bool) -> reports.Report:
        rows = self._trace_rows.copy()
        self._trace_rows.clear()
        return reports.make_report(self._gateway, rows, with_series=with_series)

    async def forget(self, name: str) -> None:
        for replica in self._gateway.fleet.replicas:
            replica.forget_hang(name)
        await self._gateway.catalog.refresh(reloaded=name)

    async def clear_own_cache(self, model: str | None, tenant: str | None) -> int:
        return await self._gateway.pipeline.clear_cache(model, tenant)

    async def drain_own(self, timeout_s: float) -> None:
        await self._gateway.pipeline.drain(timeout_s)


class _ToPrimary(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel, self._loop = channel, asyncio.get_running_loop()

    def emit(self, record: logging.LogRecord) -> None:
        self._loop.call_soon_threadsafe(self._channel.notify, "log", record.levelno, record.getMessage())


async def _serve(connection: socket.socket) -> None:
    channel = await Channel.over(connection)
    logger = logging.getLogger("control_plane")
    logger.addHandler(_ToPrimary(channel))
    logger.setLevel(logging.INFO)
    async with contextlib.AsyncExitStack() as stack:
        worker = _Worker(channel, stack)
        await channel.serve(
            {
                "start": worker.start,
                "follow": worker.follow,
                "report": worker.report,
                "forget": worker.forget,
                "clear_cache": worker.clear_own_cache,
                "drain": worker.drain_own,
            }
        )


def main() -> None:
    connection = socket.socket(fileno=os.dup(0))
    # A process that this one starts must not hold the socket open.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    running.raise_file_limit()
    uvloop.run(_serve(connection))
