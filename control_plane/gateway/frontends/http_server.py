"""HTTP/1.1 connections, parsed by httptools.

An ASGI server spends more on a request than all the rest of the gateway does. Here a connection has one
task, which answers its requests in order, and a small answer is one write.
"""

import asyncio
import contextlib
import email.utils
import heapq
import itertools
import logging
import os
import resource
import socket
import ssl
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import cast

import httptools

MAX_HEAD_BYTES = 64 * 1024
# Longer than clients keep an idle connection, or they would reuse one as it closes.
IDLE_S = 120
# Past this share of the open-file limit, idle connections make way for new ones.
_CROWDED_SHARE, _COMPLAINT_S = 0.9, 60
# So much of a body is taken in before its handler has checked the key and asked for it.
_UNASKED_BYTES = 256 * 1024
_ONE_WRITE_BYTES = 64 * 1024
_LINGER_S, _BACKLOG = 5, 4096
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_ID_PREFIX, _next_number, _MAX_ID_CHARACTERS = f"req_{os.urandom(8).hex()}", itertools.count().__next__, 200
_log = logging.getLogger(__name__)


class HttpRequest:
    """It exists once its head is read. Its body may still be arriving."""

    __slots__ = (
        "arrived_at",
        "chunks",
        "headers",
        "id",
        "is_whole",
        "keeps_alive",
        "method",
        "size_bytes",
        "url",
    )

    def __init__(self, method: bytes, url: bytes, headers: dict[str, str], keeps_alive: bool) -> None:
        self.method, self.url, self.headers, self.keeps_alive = method, url, headers, keeps_alive
        given = headers.get("x-request-id")
        is_usable = given and len(given) <= _MAX_ID_CHARACTERS and given.isascii() and given.isprintable()
        self.id = headers["x-request-id"] = (
            given if given and is_usable else f"{_ID_PREFIX}{_next_number():x}"
        )
        self.arrived_at = time.monotonic()
        self.chunks: list[bytes] = []
        self.size_bytes = 0
        self.is_whole = False


class HttpServer:
    def __init__(self, answer: Callable[["Connection", HttpRequest], Awaitable[None]]) -> None:
        """`answer` is cancelled if its client leaves."""
        self.answer = answer
        self.connections: set[Connection] = set()
        self.date = email.utils.formatdate(usegmt=True)
        self._max_files, self._complains_at = resource.getrlimit(resource.RLIMIT_NOFILE)[0], 0.0

    @contextlib.asynccontextmanager
    async def serving(
        self, listener: socket.socket, tls: ssl.SSLContext | None, flush_s: float
    ) -> AsyncIterator[None]:
        """On leaving it, clients have `flush_s` to read what they have been sent."""
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: Connection(self), sock=listener, ssl=tls, backlog=_BACKLOG)
        ticking = asyncio.create_task(self._keep_ticking(listener))
        try:
            yield
        finally:
            server.close()
            ticking.cancel()
            ends_at = time.monotonic() + flush_s
            while self.connections and time.monotonic() < ends_at:
                self._close_idle(0)
                await asyncio.sleep(0.01)
            for connection in list(self.connections):
                connection.transport.abort()

    async def _keep_ticking(self, listener: socket.socket) -> None:
        while True:
            await asyncio.sleep(1)
            self.date = email.utils.formatdate(usegmt=True)
            self._close_idle(IDLE_S)
            self._max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            # gRPC's connections take files too.
            try:
                os.close(lowest_free := os.dup(listener.fileno()))
            except OSError:
                lowest_free = self._max_files
            self.make_room(lowest_free)

    def make_room(self, newest_file: int) -> None:
        """The kernel gives out the lowest number that is free, so it says how many files are open."""
        if newest_file < _CROWDED_SHARE * self._max_files:
            return
        if (now := time.monotonic()) > self._complains_at:
            self._complains_at = now + _COMPLAINT_S
            _log.warning(
                "nearly all of the %d files that may be open are: idle connections are being closed, and "
                "new ones may fail; raise the limit (ulimit -n)",
                self._max_files,
            )
        idle = [one for one in self.connections if not (one.requests or one.transport.is_closing())]
        for connection in heapq.nsmallest(len(idle) // 4, idle, key=lambda one: one.used_at):
            connection.transport.close()

    def _close_idle(self, idle_s: float) -> None:
        since = time.monotonic() - idle_s
        for connection in [one for one in self.connections if not one.requests and one.used_at <= since]:
            connection.transport.close()


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, server: HttpServer) -> None:
        self.requests: deque[HttpRequest] = deque()  # the first is being answered
        self.used_at = time.monotonic()
        self._server, self._loop = server, asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: dict[str, str] = {}
        self._head_bytes = 0
        self._arriving: HttpRequest | None = None
        self._changed: asyncio.Future[None] | None = None
        self._is_paused = self._is_full = self._is_lost = self._awaits_body = False

    def respond(self, status: int, headers: Mapping[str, str], media_type: str, body: bytes) -> None:
        head = self._head(status, headers, f"content-type: {media_type}\r\ncontent-length: {len(body)}")
        if self._is_lost:
            return
        if self.requests[0].method == b"HEAD":
            self.transport.write(head)
        elif len(body) <= _ONE_WRITE_BYTES:
            self.transport.write(head + body)
        else:
            self.transport.writelines((head, body))

    def begin_stream(self, headers: Mapping[str, str], media_type: str) -> None:
        framing = f"content-type: {media_type}"
        # Without chunks, which HTTP/1.0 lacks, the connection's end is the stream's.
        if self.requests[0].keeps_alive or self._parser.get_http_version() != "1.0":
            framing += "\r\ntransfer-encoding: chunked"
        self._is_chunked = framing.endswith("chunked")
        self.transport.write(self._head(200, headers, framing))

    async def stream(self, data: bytes) -> None:
        """Empty data ends the stream."""
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)
        while self._is_full:
            await self._change()

    async def more_body(self) -> bool:
        """Waits for more of the request that is being answered. False if its client has left."""
        request = self.requests[0]
        if request.headers.pop("expect", "").lower() == "100-continue" and not self._is_lost:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        size_bytes, self._awaits_body = request.size_bytes, True
        try:
            while not (self._is_lost or request.is_whole or request.size_bytes > size_bytes):
                self._resume()
                await self._change()
        finally:
            self._awaits_body = False
        return not self._is_lost

    # What asyncio calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self._server.make_room(transport.get_extra_info("socket").fileno())
        self._server.connections.add(self)
        self._task = self._loop.create_task(self._answer_all())

    def connection_lost(self, _: Exception | None) -> None:
        self._server.connections.discard(self)
        self._is_lost, self._is_full = True, False
        # The parser refers to this, and a cycle would keep the body until a full collection.
        del self._parser
        if self._awaits_body:
            self._wake()
        else:
            self._task.cancel()

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._wake()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._ignore_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            # What follows a request that closes the connection is ignored.
            if not self.requests or self.requests[-1].keeps_alive or self._arriving:
                self._give_up(400, "the request is not valid HTTP/1.1")
        if self._head_bytes > MAX_HEAD_BYTES:
            self._give_up(431, f"the headers are larger than the limit of {MAX_HEAD_BYTES} bytes")
        elif len(self.requests) > 1 or (self._arriving and self._arriving.size_bytes > _UNASKED_BYTES):
            self._is_paused = True
            self.transport.pause_reading()
        self._wake()

    # What httptools calls.

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.setdefault(name.decode("latin-1").lower(), value.decode("latin-1"))

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if parser.should_upgrade():
            return
        keeps_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        self._arriving = HttpRequest(parser.get_method(), self._url, headers, keeps_alive)
        self.requests.append(self._arriving)
        self._url, self._headers, self._head_bytes = b"", {}, 0

    def on_body(self, chunk: bytes) -> None:
        if request := self._arriving:
            request.chunks.append(chunk)
            request.size_bytes += len(chunk)
            self._head_bytes = 0

    def on_message_complete(self) -> None:
        if request := self._arriving:
            request.is_whole, self._arriving, self._head_bytes = True, None, 0
            # A chunked body's trailers must not become the next request's headers.
            self._headers.clear()

    async def _answer_all(self) -> None:
        requests, answer = self.requests, self._server.answer
        try:
            while not self._is_lost:
                while not requests or self._is_full:
                    self._changed = self._loop.create_future()
                    await self._changed
                request = requests[0]
                await answer(self, request)
                if not request.is_whole:
                    await self._drop_body(request)
                if not (request.keeps_alive and request.is_whole):
                    break
                requests.popleft()
                self.used_at = time.monotonic()
                del request
                if self._is_paused and len(requests) <= 1:
                    self._resume()
        finally:
            requests.clear()
            self._arriving = None
            self.transport.close()

    async def _drop_body(self, request: HttpRequest) -> None:
        """Closing on an unread body resets the connection, and a client still sending loses its answer."""
        request.headers.pop("expect", None)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while not request.is_whole and not self.transport.is_closing() and await self.more_body():
                    request.chunks.clear()

    def _head(self, status: int, headers: Mapping[str, str], framing: str) -> bytes:
        lines = _STATUS_LINES.get(status) or f"HTTP/1.1 {status} \r\n"
        for name, value in headers.items():
            lines += f"{name}: {value}\r\n"
        if self.requests:
            lines += f"x-request-id: {self.requests[0].id}\r\n"
        if not (self.requests and self.requests[0].keeps_alive):
            lines += "connection: close\r\n"
        return f"{lines}date: {self._server.date}\r\n{framing}\r\n\r\n".encode("latin-1")

    def _ignore_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default. The parser stops at that, so the head is read again."""
        parser, url, headers = self._parser, self._url, self._headers
        if headers.pop("upgrade", None) is None:
            self._give_up(400, "the gateway is not a proxy")
            return
        self._parser, self._url, self._headers = httptools.HttpRequestParser(self), b"", {}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode("latin-1")
        self.data_received(b"%b %b HTTP/1.1\r\n%b\r\n%b" % (parser.get_method(), url, lines, rest))

    def _give_up(self, status: int, problem: str) -> None:
        if not self.requests:
            body = f'{{"error":"{problem}"}}'.encode()
            framing = f"content-type: application/json\r\ncontent-length: {len(body)}"
            self.transport.write(self._head(status, {}, framing) + body)
        self.transport.close()

    async def _change(self) -> None:
        self._changed = self._loop.create_future()
        await self._changed

    def _wake(self) -> None:
        if (changed := self._changed) and not changed.done():
            changed.set_result(None)

    def _resume(self) -> None:
        if self._is_paused and not self.transport.is_closing():
            self._is_paused = False
            self.transport.resume_reading()
