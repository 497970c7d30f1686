"""The gateway's life: bind the ports, serve until told to stop, and drain."""

import asyncio
import contextlib
import logging
import resource
import signal
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import grpc
import uvicorn
from starlette.types import ASGIApp

from control_plane.errors import HeadwayError
from control_plane.gateway.garbage import collect_garbage
from control_plane.gateway.grpc_front import Service, grpc_server
from control_plane.gateway.http_front import http_app, metrics_app
from control_plane.gateway.pipeline import Pipeline
from control_plane.gateway.recorder import Recorder
from control_plane.gateway.supervisor import Supervisor
from control_plane.gateway.upstream import Upstream
from control_plane.spec.gateway import GatewayConfig
from control_plane.triton.host import listen
from control_plane.triton.server import Ports

# For answers that are complete, but that their clients have yet to read.
_FLUSH_S = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    address: str
    metrics_url: str | None
    repository: Path | None  # where the models' tokenizers are
    only: frozenset[str]
    supervisor: Supervisor | None


class _HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        # No access log: a path can hold a user's text.
        super().__init__(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                # Longer than clients keep an idle connection, or they would reuse one as it closes.
                timeout_keep_alive=120,
                timeout_graceful_shutdown=_FLUSH_S,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The gateway drains before its servers stop."""
        yield


async def serve(
    config: GatewayConfig,
    backend: Backend,
    ports: Ports,
    recorder: Recorder | None,
    make_service: Callable[[Pipeline], Service],
) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    pipeline = Pipeline(
        config, Upstream(backend.address, backend.metrics_url), backend.repository, backend.only, recorder
    )
    service = make_service(pipeline)
    async with contextlib.AsyncExitStack() as stack:
        if recorder:
            # Entered first and so left last, when no request can end any more.
            await stack.enter_async_context(recorder.writing())
        stack.push_async_callback(pipeline.close)
        try:
            await pipeline.catalog.refresh()
        except grpc.aio.AioRpcError as error:
            _log.warning(
                "no Triton answers at %s (%s); serving 503 until one does", backend.address, error.code().name
            )
        await _open_grpc(grpc_server(pipeline, service), ports, stack)
        await _open_http(http_app(pipeline), listen(ports.host, ports.http), stack)
        if ports.metrics:
            await _open_http(metrics_app(pipeline), listen(ports.host, ports.metrics), stack)
        chores = [pipeline.catalog.keep_current(), collect_garbage(lambda: pipeline.open_requests)]
        chores += [backend.supervisor.keep_alive(pipeline)] if backend.supervisor else []
        tasks = [asyncio.create_task(chore) for chore in chores]
        for task in tasks:
            stack.callback(task.cancel)
        stop = _stop_signal()
        models = ", ".join(pipeline.catalog.names()) or "no models"
        _log.info(
            "serving %s on http://%s and gRPC %s",
            models,
            ports.address(ports.http),
            ports.address(ports.grpc),
        )
        await asyncio.wait([stop, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task.done():
                task.result()

        _log.info("finishing the requests under way; signal again to stop at once")
        drain = asyncio.create_task(_drain(pipeline, service))
        await asyncio.wait([drain, _stop_signal()], return_when=asyncio.FIRST_COMPLETED)
        drain.cancel()


async def _drain(pipeline: Pipeline, service: Service) -> None:
    await asyncio.gather(pipeline.drain(pipeline.config.file.limits.drain_timeout), service.drain())


def _stop_signal() -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    received: asyncio.Future[None] = loop.create_future()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: None if received.done() else received.set_result(None))
    return received


async def _open_grpc(server: grpc.aio.Server, ports: Ports, stack: contextlib.AsyncExitStack) -> None:
    try:
        server.add_insecure_port(
            f"[{ports.host}]:{ports.grpc}" if ":" in ports.host else f"{ports.host}:{ports.grpc}"
        )
    except RuntimeError:
        raise HeadwayError(
            f"port {ports.grpc} on {ports.host} is in use: choose another with --grpc-port"
        ) from None
    await server.start()
    stack.push_async_callback(server.stop, _FLUSH_S)


async def _open_http(app: ASGIApp, listener: socket.socket, stack: contextlib.AsyncExitStack) -> None:
    server = _HttpServer(app)
    task = asyncio.create_task(server.serve([listener]))

    async def stop() -> None:
        server.should_exit = True
        await task

    stack.push_async_callback(stop)
