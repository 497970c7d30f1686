"""Opens a gateway's ports."""

import asyncio
import contextlib
import socket

import grpc

from control_plane.gateway.frontends.exchange import Routes
from control_plane.gateway.frontends.grpc import Service, grpc_servers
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
    routes: Routes,
    http: socket.socket,
    host: str,
    grpc_port: int,
    tls: ServerTls | None,
    stack: contextlib.AsyncExitStack,
) -> None:
    """The gRPC port must have been reserved, since whoever else listens on it would share its calls."""
    servers: list[grpc.aio.Server] = []
    target = Address(host, grpc_port).target
    stack.push_async_callback(lambda: asyncio.gather(*(server.stop(_FLUSH_S) for server in servers)))
    for server in grpc_servers(gateway, service):
        if tls:
            server.add_secure_port(target, tls.grpc_credentials())
        else:
            server.add_insecure_port(target)
        await server.start()
        servers.append(server)
    await open_http(gateway, http_routes([*service.routes(), *routes]), http, tls, stack)


async def open_http(
    gateway: Gateway,
    routes: Routes,
    listener: socket.socket,
    tls: ServerTls | None,
    stack: contextlib.AsyncExitStack,
) -> None:
    server = HttpServer(Router(gateway, routes).answer)
    await stack.enter_async_context(server.serving(listener, tls.context() if tls else None, _FLUSH_S))
