"""Passes to the primary what must speak for the whole gateway: its control plane, dashboard and metrics."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import aiohttp
import grpc
from google.protobuf import descriptor_pool
from yarl import URL

from control_plane.gateway.frontends.exchange import Exchange, Routes
from control_plane.gateway.frontends.grpc import Context
from control_plane.gateway.workers.channel import Disconnected

_OWN_HEADERS = ("content-length", "content-type", "date", "connection", "x-request-id")


@dataclass(frozen=True)
class PrimaryPorts:
    """On loopback. They check keys as the public ones do."""

    http: str
    grpc: str
    routes: list[tuple[str, str]]  # each with its methods
    service: str
    descriptor: bytes  # of the service's file


class Relay:
    def __init__(self, primary: PrimaryPorts) -> None:
        self.name, self._primary = primary.service, primary
        self._channel = grpc.aio.insecure_channel(
            primary.grpc,
            [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)],
        )
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout())
        pool = descriptor_pool.Default()
        pool.AddSerializedFile(primary.descriptor)
        # On the wire, a unary answer is a stream of one.
        self.handlers = {
            method.name: grpc.unary_stream_rpc_method_handler(functools.partial(self._call, method.name))
            for method in pool.FindServiceByName(self.name).methods
        }

    def routes(self) -> Routes:
        return [(methods, path, self._request) for methods, path in self._primary.routes]

    def background_tasks(self) -> list[Callable[[], Awaitable[None]]]:
        return []

    async def drain(self) -> None:
        pass

    async def close(self) -> None:
        await self._channel.close()
        await self._session.close()

    async def _call(self, method: str, raw: bytes, context: Context) -> None:
        metadata = [pair for pair in context.invocation_metadata() if pair[0] == "authorization"]
        call = self._channel.unary_stream(f"/{self.name}/{method}")(raw, metadata=metadata)
        with contextlib.ExitStack() as stack:
            stack.callback(call.cancel)
            try:
                async for message in call:
                    await context.write(message)
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), error.details() or "")

    async def _request(self, exchange: Exchange) -> None:
        body = None
        if is_post := exchange.method == "POST":
            # Before the body is read. The primary then counts any refusal.
            exchange.require_admin(exchange.request.url.decode("latin-1")[:100])
            body = await exchange.body()
        path = URL(exchange.request.url.decode("latin-1"), encoded=True).raw_path_qs
        key = exchange.headers.get("authorization", "")
        try:
            async with self._session.request(
                "POST" if is_post else "GET",
                URL(f"http://{self._primary.http}{path}", encoded=True),
                data=body,
                headers={"authorization": key} if key else {},
            ) as answer:
                content = await answer.read()
        except aiohttp.ClientError:
            raise Disconnected from None
        headers = {name: value for name, value in answer.headers.items() if name not in _OWN_HEADERS}
        exchange.respond(content, answer.status, headers, answer.headers["content-type"])
