"""The gateway's life: bind the ports, serve until told to stop, and drain."""

import asyncio
import contextlib
import functools
import json
import logging
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from google.protobuf import descriptor_pool

from control_plane.errors import HeadwayError
from control_plane.files import write_atomically
from control_plane.gateway import running
from control_plane.gateway.batches.routes import serving_batches
from control_plane.gateway.frontends.grpc import Service
from control_plane.gateway.frontends.http import metrics_routes, whole_gateway_routes
from control_plane.gateway.frontends.listening import open_http, open_ports
from control_plane.gateway.gateway import Backend, Gateway, Peers
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.telemetry.recorder import Recorder
from control_plane.gateway.tls import ServerTls
from control_plane.triton.server.host import listen, local_address, reserve_port

_LOOPBACK = "127.0.0.1"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listeners:
    host: str
    grpc_port: int  # 0 is any that is free
    http: socket.socket
    metrics: socket.socket | None
    tls: ServerTls | None
    ready_file: Path | None
    workers: int = 1


async def serve(
    settings: LiveSettings,
    backend: Backend,
    listeners: Listeners,
    recorder: Recorder | None,
    make_service: Callable[[Gateway], Service],
) -> None:
    running.raise_file_limit()
    gateway = Gateway(settings, backend, recorder.record if recorder else None, Peers())
    service = make_service(gateway)
    async with contextlib.AsyncExitStack() as stack:
        if recorder:
            # Entered first and so left last, when no request can end any more.
            await stack.enter_async_context(recorder.writing())
        stack.push_async_callback(gateway.close)
        await gateway.start()
        for named in backend.addresses:
            own = [replica for replica in gateway.fleet.replicas if replica.named == named]
            if not any(replica.is_up for replica in own):
                trouble = own[0].trouble if own else "its name does not resolve"
                _log.warning("serving without %s until it answers: %s", named, trouble)
        reloading = functools.partial(settings.keep_reloading, gateway.reconfigure)
        running.start_tasks([reloading, *gateway.background_tasks(), *service.background_tasks()], stack)
        held = stack.enter_context(contextlib.ExitStack())
        grpc_port = _reserved(held, listeners.host, listeners.grpc_port, "--grpc-port")
        ports = {"http": listeners.http.getsockname()[1], "grpc": grpc_port}
        if listeners.workers > 1:
            listeners.http.close()
            _reserved(held, listeners.host, ports["http"], "--http-port")
            await _start_workers(gateway, service, backend, listeners, ports, stack)
        else:
            batches = await stack.enter_async_context(serving_batches(gateway))
            await open_ports(
                gateway, service, batches, listeners.http, listeners.host, grpc_port, listeners.tls, stack
            )
        if listeners.metrics:
            await open_http(gateway, metrics_routes(), listeners.metrics, None, stack)
            ports["metrics"] = listeners.metrics.getsockname()[1]
        stop = _stop_signal()
        _announce(listeners, ports, gateway.catalog.names(), stack)
        await stop

        _log.info("finishing the requests under way; signal again to stop at once")
        drain = asyncio.create_task(_drain(gateway, service))
        await asyncio.wait([drain, _stop_signal()], return_when=asyncio.FIRST_COMPLETED)
        drain.cancel()


async def _start_workers(
    gateway: Gateway,
    service: Service,
    backend: Backend,
    listeners: Listeners,
    ports: dict[str, int],
    stack: contextlib.AsyncExitStack,
) -> None:
    """They take over the public ports, and this process listens on loopback for what they pass on."""
    from control_plane.gateway.workers.pool import Pool
    from control_plane.gateway.workers.relay import PrimaryPorts
    from control_plane.gateway.workers.worker import Setup

    own_http = stack.enter_context(listen(_LOOPBACK, 0, "--workers"))
    own_grpc_port = reserve_port(stack.enter_context(contextlib.ExitStack()))
    await open_ports(gateway, service, [], own_http, _LOOPBACK, own_grpc_port, None, stack)
    primary = PrimaryPorts(
        local_address(_LOOPBACK, own_http.getsockname()[1]),
        local_address(_LOOPBACK, own_grpc_port),
        [(methods, path) for methods, path, _ in (*whole_gateway_routes(), *service.routes())],
        service.name,
        descriptor_pool.Default().FindServiceByName(service.name).file.serialized_pb,
    )
    setup = functools.partial(
        Setup,
        backend=replace(backend, supervisor=None),
        host=listeners.host,
        http_port=ports["http"],
        grpc_port=ports["grpc"],
        tls=listeners.tls,
        records_trace=gateway.record is not None,
        primary=primary,
    )
    pool = gateway.peers = Pool(gateway, listeners.workers, setup)
    stack.push_async_callback(pool.close)
    await pool.start()


def _reserved(stack: contextlib.ExitStack, host: str, port: int, flag: str) -> int:
    try:
        return reserve_port(stack, host, port)
    except OSError:
        raise HeadwayError(f"port {port} on {host} is in use: choose another with {flag}") from None


def _announce(
    listeners: Listeners, ports: dict[str, int], models: list[str], stack: contextlib.AsyncExitStack
) -> None:
    addresses = {name: local_address(listeners.host, port) for name, port in ports.items()}
    if listeners.ready_file:
        write_atomically(listeners.ready_file, json.dumps(addresses) + "\n")
        stack.callback(listeners.ready_file.unlink, missing_ok=True)
    url = f"{'https' if listeners.tls else 'http'}://{addresses['http']}"
    _log.info("serving %s on %s and gRPC %s", ", ".join(models) or "no models", url, addresses["grpc"])


async def _drain(gateway: Gateway, service: Service) -> None:
    timeout_s = gateway.settings.file.limits.drain_timeout
    await asyncio.gather(gateway.pipeline.drain(timeout_s), gateway.peers.drain(timeout_s), service.drain())


def _stop_signal() -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    received: asyncio.Future[None] = loop.create_future()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: None if received.done() else received.set_result(None))
    return received
