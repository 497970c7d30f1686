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
from control_plane.gateway.frontends.grpc import Service, grpc_server
from control_plane.gateway.frontends.http import http_app, metrics_app
from control_plane.gateway.garbage import collect_garbage
from control_plane.gateway.pipeline.pipeline import Pipeline
from control_plane.gateway.reloading import keep_reloading
from control_plane.gateway.restarting import keep_alive
from control_plane.gateway.telemetry.recorder import Recorder
from control_plane.gateway.tls import ServerTls
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import ReplicaAddress
from control_plane.spec.gateway import GatewayConfig
from control_plane.triton.connection import Address
from control_plane.triton.server.host import listen
from control_plane.triton.server.process import Ports
from control_plane.triton.server.supervisor import Supervisor

# For answers that are complete, but that their clients have yet to read.
_FLUSH_S = 3
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    seeds: tuple[ReplicaAddress, ...]
    repository: Path | None  # where the models' tokenizers are
    only: frozenset[str]
    supervisor: Supervisor | None


@dataclass(frozen=True)
class Front:
    ports: Ports
    tls: ServerTls | None
    settings_path: Path | None
    read_settings: Callable[[], GatewayConfig]


class _HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, tls: ServerTls | None) -> None:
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
                ssl_certfile=tls.certificate if tls else None,
                ssl_keyfile=tls.key if tls else None,
            )
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The gateway drains before its servers stop."""
        yield


async def serve(
    config: GatewayConfig,
    backend: Backend,
    front: Front,
    recorder: Recorder | None,
    make_service: Callable[[Pipeline], Service],
) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    ports, fleet = front.ports, Fleet(backend.seeds, config.file)
    pipeline = Pipeline(config, fleet, backend.repository, backend.only, recorder)
    service = make_service(pipeline)
    async with contextlib.AsyncExitStack() as stack:
        if recorder:
            # Entered first and so left last, when no request can end any more.
            await stack.enter_async_context(recorder.writing())
        stack.push_async_callback(pipeline.close)
        if pipeline.sharing:
            await pipeline.sharing.store.connect()
        await fleet.start()
        await pipeline.catalog.refresh()
        for seed in backend.seeds:
            if not any(each.seed == seed for each in fleet.up):
                _log.warning("no Triton answers at %s; serving without it until one does", seed.address)
        await _open_grpc(grpc_server(pipeline, service), front, stack)
        await _open_http(
            http_app(pipeline, service.routes()), listen(ports.host, ports.http), front.tls, stack
        )
        if ports.metrics:
            await _open_http(metrics_app(pipeline), listen(ports.host, ports.metrics), None, stack)
        background_tasks = [
            fleet.keep_current(),
            pipeline.catalog.keep_current(),
            keep_reloading(pipeline, front.settings_path, front.read_settings),
            collect_garbage(lambda: pipeline.open_requests),
            *service.background_tasks(),
        ]
        background_tasks += [pipeline.sharing.keep_alive()] if pipeline.sharing else []
        background_tasks += [keep_alive(backend.supervisor, pipeline)] if backend.supervisor else []
        tasks = [asyncio.create_task(chore) for chore in background_tasks]
        for task in tasks:
            stack.callback(task.cancel)
        stop = _stop_signal()
        models = ", ".join(pipeline.catalog.names()) or "no models"
        _log.info(
            "serving %s on %s://%s and gRPC %s",
            models,
            "https" if front.tls else "http",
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


async def _open_grpc(server: grpc.aio.Server, front: Front, stack: contextlib.AsyncExitStack) -> None:
    ports = front.ports
    target = Address(ports.host, ports.grpc).target
    try:
        if front.tls:
            server.add_secure_port(target, front.tls.grpc_credentials())
        else:
            server.add_insecure_port(target)
    except RuntimeError:
        raise HeadwayError(
            f"port {ports.grpc} on {ports.host} is in use: choose another with --grpc-port"
        ) from None
    await server.start()
    stack.push_async_callback(server.stop, _FLUSH_S)


async def _open_http(
    app: ASGIApp, listener: socket.socket, tls: ServerTls | None, stack: contextlib.AsyncExitStack
) -> None:
    server = _HttpServer(app, tls)
    task = asyncio.create_task(server.serve([listener]))

    async def stop() -> None:
        server.should_exit = True
        await task

    stack.push_async_callback(stop)
