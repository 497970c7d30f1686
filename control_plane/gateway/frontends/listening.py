"""Opens a gateway's ports."""

import contextlib
import socket

from control_plane.errors import HeadwayError
from control_plane.gateway.frontends.exchange import Routes
from control_plane.gateway.frontends.grpc import Service, grpc_server
from control_plane.gateway.frontends.http import Router, http_routes
from control_plane.gateway.frontends.http_server import HttpServer
from control_plane.gateway.gateway import Gateway
from control_plane.gateway.tls import ServerTls
from control_plane.triton.connection import Address

# For answers that are complete, but that their clients have yet to read.
_FLUSH_S = 3


async def open_ports(
    gateway: Gateway,
    service: Service,
    http: socket.socket,
    host: str,
    grpc_port: int,
    tls: ServerTls | None,
    stack: contextlib.AsyncExitStack,
    *,
    is_shared: bool = False,
) -> int:
    """Returns the gRPC port, which is any that is free if 0 is asked for."""
    server, target = grpc_server(gateway, service, shares_port=is_shared), Address(host, grpc_port).target
    try:
        port = (
            server.add_secure_port(target, tls.grpc_credentials())
            if tls
            else server.add_insecure_port(target)
        )
    except RuntimeError:
        raise HeadwayError(f"port {grpc_port} on {host} is in use: choose another with --grpc-port") from None
    await server.start()
    stack.push_async_callback(server.stop, _FLUSH_S)
    await open_http(gateway, http_routes(service.routes()), http, tls, stack)
    return int(port)


async def open_http(
    gateway: Gateway,
    routes: Routes,
    listener: socket.socket,
    tls: ServerTls | None,
    stack: contextlib.AsyncExitStack,
) -> None:
    server = HttpServer(Router(gateway, routes).answer)
    await stack.enter_async_context(server.serving(listener, tls.context() if tls else None, _FLUSH_S))
