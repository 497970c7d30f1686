"""The gateway's life: bind the ports, serve until told to stop, and drain."""

import asyncio
import contextlib
import gc
import json
import logging
import resource
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import grpc

from control_plane.errors import HeadwayError
from control_plane.files import write_atomically
from control_plane.gateway.frontends.grpc import Service, grpc_server
from control_plane.gateway.frontends.http import Router, http_routes, metrics_routes
from control_plane.gateway.frontends.http_server import HttpServer
from control_plane.gateway.gateway import Backend, Gateway
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.telemetry.recorder import Recorder
from control_plane.gateway.tls import ServerTls
from control_plane.triton.connection import Address
from control_plane.triton.server.host import local_address

# For answers that are complete, but that their clients have yet to read.
_FLUSH_S = 3
_YOUNG_OBJECTS = 5000
_NEVER = 2**30
_GARBAGE_CHECK_S = 2.0
# A request takes about 30 µs to walk, so full collections get a third of a percent of the time.
_PAUSE_S_PER_REQUEST = 0.01
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listeners:
    host: str
    grpc_port: int  # 0 is any that is free
    http: socket.socket
    metrics: socket.socket | None
    tls: ServerTls | None
    ready_file: Path | None


async def serve(
    settings: LiveSettings,
    backend: Backend,
    listeners: Listeners,
    recorder: Recorder | None,
    make_service: Callable[[Gateway], Service],
) -> None:
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    gateway = Gateway(settings, backend, recorder)
    service = make_service(gateway)
    async with contextlib.AsyncExitStack() as stack:
        if recorder:
            # Entered first and so left last, when no request can end any more.
            await stack.enter_async_context(recorder.writing())
        stack.push_async_callback(gateway.close)
        await gateway.start()
        for named in backend.addresses:
            if not any(replica.named == named for replica in gateway.fleet.up):
                _log.warning("no Triton answers at %s; serving without it until one does", named.address)
        grpc_port = await _open_grpc(grpc_server(gateway, service), listeners, stack)
        await _open_http(Router(gateway, http_routes(service.routes())), listeners.http, listeners.tls, stack)
        if listeners.metrics:
            await _open_http(Router(gateway, metrics_routes()), listeners.metrics, None, stack)
        garbage = _pace_garbage_collection(lambda: gateway.pipeline.open_requests)
        tasks = list(
            map(asyncio.create_task, [*gateway.background_tasks(), *service.background_tasks(), garbage])
        )
        for task in tasks:
            stack.callback(task.cancel)
        stop = _stop_signal()
        _announce(listeners, grpc_port, gateway.catalog.names(), stack)
        await asyncio.wait([stop, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            if task.done():
                task.result()

        _log.info("finishing the requests under way; signal again to stop at once")
        drain = asyncio.create_task(_drain(gateway, service))
        await asyncio.wait([drain, _stop_signal()], return_when=asyncio.FIRST_COMPLETED)
        drain.cancel()


def _announce(
    listeners: Listeners, grpc_port: int, models: list[str], stack: contextlib.AsyncExitStack
) -> None:
    ports = {"http": listeners.http.getsockname()[1], "grpc": grpc_port}
    ports |= {"metrics": listeners.metrics.getsockname()[1]} if listeners.metrics else {}
    addresses = {name: local_address(listeners.host, port) for name, port in ports.items()}
    if listeners.ready_file:
        write_atomically(listeners.ready_file, json.dumps(addresses) + "\n")
        stack.callback(listeners.ready_file.unlink, missing_ok=True)
    url = f"{'https' if listeners.tls else 'http'}://{addresses['http']}"
    _log.info("serving %s on %s and gRPC %s", ", ".join(models) or "no models", url, addresses["grpc"])


async def _drain(gateway: Gateway, service: Service) -> None:
    await asyncio.gather(gateway.pipeline.drain(gateway.settings.file.limits.drain_timeout), service.drain())


def _stop_signal() -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    received: asyncio.Future[None] = loop.create_future()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: None if received.done() else received.set_result(None))
    return received


async def _open_grpc(server: grpc.aio.Server, listeners: Listeners, stack: contextlib.AsyncExitStack) -> int:
    target = Address(listeners.host, listeners.grpc_port).target
    try:
        if listeners.tls:
            port = server.add_secure_port(target, listeners.tls.grpc_credentials())
        else:
            port = server.add_insecure_port(target)
    except RuntimeError:
        raise HeadwayError(
            f"port {listeners.grpc_port} on {listeners.host} is in use: choose another with --grpc-port"
        ) from None
    await server.start()
    stack.push_async_callback(server.stop, _FLUSH_S)
    return int(port)


async def _open_http(
    router: Router, listener: socket.socket, tls: ServerTls | None, stack: contextlib.AsyncExitStack
) -> None:
    await stack.enter_async_context(
        HttpServer(router.answer).serving(listener, tls.context() if tls else None, _FLUSH_S)
    )


async def _pace_garbage_collection(open_requests: Callable[[], int]) -> None:
    """A full collection walks every waiting request, while all the others stall."""
    # Otherwise each full collection also walks all that was imported.
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS, 10, _NEVER)
    collected_at = time.monotonic()
    while True:
        await asyncio.sleep(_GARBAGE_CHECK_S)
        if (
            any(gc.get_count()[1:])
            and time.monotonic() - collected_at > _PAUSE_S_PER_REQUEST * open_requests()
        ):
            gc.collect()
            collected_at = time.monotonic()
