"""What every HTTP route shares: bounded bodies, errors, and server-sent events."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from control_plane.errors import brief
from control_plane.gateway.auth import Arrival, Tenant
from control_plane.gateway.errors import (
    Invalid,
    QueueFull,
    RequestError,
    TooLarge,
    UploadStalled,
    as_request_error,
)
from control_plane.gateway.frontends.http_server import Connection, HttpRequest
from control_plane.gateway.frontends.json_text import INLINE_JSON_BYTES, to_json
from control_plane.gateway.gateway import Gateway
from control_plane.gateway.requests.execution import Reply

# How many bodies of the largest size may be arriving, or waiting to be parsed, at once.
UPLOADS_AT_ONCE = 8
# An upload slower than this, over its whole length, counts as stalled.
_MIN_UPLOAD_BYTES_PER_SECOND = 10_000
# Copying more at once would hold up other requests.
_PIECE_BYTES = 2**20
_ANY_HEADER = zlib.MAX_WBITS | 32
ErrorBody = Callable[[RequestError], dict[str, Any]]
Parsed = TypeVar("Parsed")


class Uploads:
    """The bytes of the bodies that are being read."""

    size_bytes = 0


class Exchange:
    tenant: Tenant | None = None
    responding = False
    counted = False  # in the metrics

    def __init__(
        self,
        gateway: Gateway,
        uploads: Uploads,
        connection: Connection,
        request: HttpRequest,
        path: Mapping[str, str],
    ) -> None:
        """`path` has the parts of it that the route names."""
        self.gateway, self.request, self.headers, self.path = gateway, request, request.headers, path
        self._uploads, self._connection = uploads, connection

    @property
    def method(self) -> str:
        return self.request.method.decode()

    @property
    def query(self) -> bytes:
        return self.request.url.partition(b"?")[2]

    def authenticate(self) -> Tenant:
        self.tenant = self.gateway.settings.auth.tenant(self.headers)
        return self.tenant

    def require_admin(self, action: str) -> None:
        self.gateway.settings.auth.require_admin(self.authenticate(), action)

    def hand_over(self) -> Arrival:
        """To the pipeline, which counts the request from here on."""
        self.counted = True
        return Arrival(self.tenant or self.authenticate(), self.headers, self.request.arrived_at)

    async def body(self) -> bytes:
        request, limit = self.request, self.gateway.settings.file.limits.max_body
        if not request.is_whole:
            await self._read(limit)
        if request.size_bytes > limit:
            raise _too_large(limit)
        chunks, request.chunks = request.chunks, []
        # A large join lets go of the GIL.
        is_large = request.size_bytes > _PIECE_BYTES
        raw = await asyncio.to_thread(b"".join, chunks) if is_large else b"".join(chunks)
        del chunks
        return await self._inflated(raw, limit) if "content-encoding" in self.headers else raw

    async def parse_elsewhere(self, parse: Callable[..., Parsed], body: bytes, *arguments: object) -> Parsed:
        """For a body with more than `INLINE_JSON_BYTES` of JSON."""
        with self._room(len(body)):
            return await self.gateway.offload.run(parse, body, *arguments)

    def respond(
        self,
        body: bytes,
        status: int = 200,
        headers: Mapping[str, str] = {},
        media_type: str = "application/json",
    ) -> None:
        self.responding = True
        self._connection.respond(status, self._with_limits(headers), media_type, body)

    def refuse(self, failure: Exception, error_body: ErrorBody) -> None:
        error = as_request_error(failure)
        if self.method == "POST" and not self.counted:
            error = self.gateway.pipeline.turned_away(error, self.tenant, self.path.get("model", ""))
        headers = {"retry-after": error.retry_after} if error.retry_after else {}
        if error.http_status == 401:
            headers["www-authenticate"] = "Bearer"
        if has_stalled := isinstance(error, UploadStalled):
            self.request.keeps_alive = False
        self.request.chunks.clear()
        self.respond(to_json(error_body(error)), error.http_status, headers)
        if has_stalled:
            self._connection.transport.close()

    async def send_events(self, events: AsyncIterator[bytes], reply: Reply, error_body: ErrorBody) -> None:
        await self.send_stream(events, reply, error_body, b"data: %b\n\n")

    async def send_stream(
        self, pieces: AsyncIterator[bytes], reply: Reply, error_body: ErrorBody, frame: bytes = b"%b"
    ) -> None:
        """An error after the first byte becomes the last event, so that a broken answer never looks whole."""
        self.responding, connection = True, self._connection
        connection.begin_stream(
            {**self._with_limits(reply.headers), "cache-control": "no-cache"},
            "text/event-stream; charset=utf-8",
        )
        try:
            async for piece in pieces:
                await connection.stream(frame % piece)
        except Exception as failure:
            reply.close(error := as_request_error(failure))
            await connection.stream(b"data: %b\n\n" % to_json(error_body(error)))
        await connection.stream(b"")

    async def send_file(self, pieces: AsyncIterator[bytes], media_type: str) -> None:
        if self.method == "HEAD":
            self.respond(b"", media_type=media_type)
            return
        self.responding = True
        self._connection.begin_stream({"x-content-type-options": "nosniff"}, media_type)
        async for piece in pieces:
            await self._connection.stream(piece)
        await self._connection.stream(b"")

    async def body_pieces(self) -> AsyncIterator[bytes]:
        """For a body that is never held whole. The client is read only as fast as they are taken."""
        while True:
            while self.request.chunks:
                yield self.request.chunks.pop(0)
            if self.request.is_whole:
                return
            await self._more_body()

    def _with_limits(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        if not (self.tenant and self.tenant.quota.is_limited):
            return headers
        headers = dict(headers)
        for name, own in self.tenant.quota.standing(time.monotonic()).items():
            headers[f"x-ratelimit-limit-{name}"] = str(own.limit)
            headers[f"x-ratelimit-remaining-{name}"] = str(own.remaining)
            headers[f"x-ratelimit-reset-{name}"] = f"{round(own.full_in_s, 3):g}s"
        return headers

    async def _read(self, limit: int) -> None:
        if int(self.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        request, counted_bytes = self.request, 0
        try:
            while not request.is_whole and request.size_bytes <= limit:
                await self._more_body()
                self._uploads.size_bytes += request.size_bytes - counted_bytes
                counted_bytes = request.size_bytes
                self._require_room(counted_bytes)
        finally:
            self._uploads.size_bytes -= counted_bytes

    async def _more_body(self) -> None:
        request, timeout_s = self.request, self.gateway.settings.file.limits.upload_timeout
        due_at = request.arrived_at + request.size_bytes / _MIN_UPLOAD_BYTES_PER_SECOND
        try:
            async with asyncio.timeout(timeout_s + min(due_at - time.monotonic(), 0)):
                if not await self._connection.more_body():
                    raise Invalid("the client left before it had sent the whole body")
        except TimeoutError:
            raise UploadStalled(
                f"the upload stalled after {request.size_bytes} bytes; the limit is {timeout_s:g} s"
            ) from None

    def _require_room(self, size_bytes: int) -> None:
        """Small requests get through however many large ones are arriving."""
        room_bytes = UPLOADS_AT_ONCE * self.gateway.settings.file.limits.max_body
        if size_bytes > INLINE_JSON_BYTES and self._uploads.size_bytes > room_bytes:
            raise too_many_uploads()

    @contextmanager
    def _room(self, size_bytes: int) -> Iterator[None]:
        self._require_room(size_bytes)
        self._uploads.size_bytes += size_bytes
        try:
            yield
        finally:
            self._uploads.size_bytes -= size_bytes

    async def _inflated(self, raw: bytes, limit: int) -> bytes:
        encoding = self.headers["content-encoding"].strip().lower()
        if encoding == "identity":
            return raw
        if encoding not in ("gzip", "deflate"):
            raise Invalid(f"the content-encoding {brief(encoding)} is not supported: use gzip or deflate")
        with self._room(len(raw)):
            inflater = zlib.decompressobj(_ANY_HEADER)
            rest, piece, read_bytes, size_bytes = b"", b"", 0, 0
            # At first it is only measured, so that a small body that grows too large takes no memory.
            while not inflater.eof and size_bytes <= limit:
                if not rest:
                    # In slices, since each call copies the input that it leaves.
                    rest, read_bytes = raw[read_bytes : read_bytes + _PIECE_BYTES], read_bytes + _PIECE_BYTES
                try:
                    piece = await asyncio.to_thread(inflater.decompress, rest, _PIECE_BYTES)
                except zlib.error:
                    raise Invalid(f"the body is not valid {encoding} data") from None
                if not (piece or inflater.eof) and read_bytes >= len(raw):
                    raise Invalid(f"the body's {encoding} data is cut short")
                rest, size_bytes = inflater.unconsumed_tail, size_bytes + len(piece)
                piece = piece if inflater.eof else b""
            if size_bytes > limit:
                raise _too_large(limit)
            if size_bytes == len(piece):
                return piece
            with self._room(size_bytes):
                return await asyncio.to_thread(zlib.decompress, raw, _ANY_HEADER, size_bytes)


def too_many_uploads() -> QueueFull:
    return QueueFull("too many large uploads are under way", retry_after_s=1)


def _too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is larger than the limit of {limit} bytes ({limit / 2**20:.3g} MB)")


Handler = Callable[[Exchange], Awaitable[None]]
# Each route's methods, path and handler.
Routes = list[tuple[str, str, Handler]]
