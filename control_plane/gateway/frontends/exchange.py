"""What every HTTP route shares: bounded bodies, disconnects, errors, and server-sent events."""

import asyncio
import contextlib
import json
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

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
from control_plane.gateway.gateway import Gateway

# How many bodies of the largest size may be arriving at once.
_UPLOADS_AT_ONCE = 8
# An upload slower than this, over its whole length, counts as stalled.
_MIN_UPLOAD_BYTES_PER_SECOND = 10_000
_INLINE_BYTES = 256 * 1024
_LINGER_S = 5
MAX_JSON_VALUES = 3_000_000
MAX_JSON_CONTAINERS = 300_000
ErrorBody = Callable[[RequestError], dict[str, Any]]


def to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def utf8(text: str, name: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise Invalid(f"{name} holds a lone surrogate, which is not valid Unicode") from None


def parse_json_object(raw: bytes) -> dict[str, Any]:
    # Parsing holds up every other request, for a time that goes with the values more than the bytes.
    if len(raw) > MAX_JSON_CONTAINERS and (
        raw.count(b"[") + raw.count(b"{") > MAX_JSON_CONTAINERS or raw.count(b",") > MAX_JSON_VALUES
    ):
        raise TooLarge(
            f"the JSON has more than the limit of {MAX_JSON_VALUES:,} values or {MAX_JSON_CONTAINERS:,} "
            "lists and objects: send tensors as binary data"
        )
    try:
        value = json.loads(raw)
    except RecursionError:
        raise Invalid("the JSON is nested too deeply: the limit is about 1,000 levels") from None
    except ValueError as error:
        raise Invalid(f"the body is not valid JSON: {str(error)[:200]}") from None
    if not isinstance(value, dict):
        raise Invalid("the body must be a JSON object")
    return value


class Uploads:
    """The bytes of the bodies that are being read."""

    size_bytes = 0


class Exchange:
    def __init__(
        self, gateway: Gateway, uploads: Uploads, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.gateway = gateway
        self.arrived_at = time.monotonic()
        self.headers = Headers(scope=scope)
        self.method: str = scope["method"]
        self.path: dict[str, str] = scope.get("path_params", {})
        self.query: bytes = scope["query_string"]
        self.target: str = scope["path"]
        self.tenant: Tenant | None = None
        self.responding = self._body_ended = False
        self.counted = False  # in the metrics
        self.watcher: asyncio.Task[None] | None = None
        self._uploads, self._scope, self._receive, self._send = uploads, scope, receive, send

    def authenticate(self) -> Tenant:
        self.tenant = self.gateway.settings.auth.tenant(self.headers)
        return self.tenant

    def require_admin(self, action: str) -> None:
        self.gateway.settings.auth.require_admin(self.authenticate(), action)

    def hand_over(self) -> Arrival:
        """To the pipeline, which counts the request from here on."""
        self.counted = True
        return Arrival(self.tenant or self.authenticate(), self.headers, self.arrived_at)

    async def body(self) -> bytes:
        """Once the body is read, the client's leaving cancels the handler."""
        limit = self.gateway.settings.file.limits.max_body
        too_large = TooLarge(f"the body is larger than the limit of {limit} bytes ({limit / 2**20:.3g} MB)")
        if int(self.headers.get("content-length", 0)) > limit:
            raise too_large
        raw = await self._read(limit, too_large)
        handler = asyncio.current_task()
        assert handler
        self.watcher = asyncio.create_task(self._cancel_on_disconnect(handler))
        encoding = self.headers.get("content-encoding", "identity").strip().lower()
        if encoding == "identity":
            return raw
        if encoding not in ("gzip", "deflate"):
            raise Invalid(f"the content-encoding {brief(encoding)} is not supported: use gzip or deflate")
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            raw = await asyncio.to_thread(inflater.decompress, raw, limit + 1)
        except zlib.error:
            raise Invalid(f"the body is not valid {encoding} data") from None
        if len(raw) > limit:
            raise too_large
        if not inflater.eof:
            raise Invalid(f"the body's {encoding} data is cut short")
        return raw

    async def respond(
        self,
        body: bytes,
        status: int = 200,
        headers: dict[str, str] | None = None,
        media_type: str = "application/json",
    ) -> None:
        self.responding = True
        await Response(body, status, headers, media_type)(self._scope, self._receive, self._send)

    async def refuse(self, body: bytes, status: int, headers: dict[str, str]) -> None:
        """Closing on an unread body resets the connection, and a client still sending would lose this."""
        self.responding = True
        raw_headers = Response(body, status, headers, "application/json").raw_headers
        await self._send({"type": "http.response.start", "status": status, "headers": raw_headers})
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_S):
                while status != 408 and not self._body_ended:
                    self._body_ended = not (await self._receive()).get("more_body", False)
        await self._send({"type": "http.response.body", "body": b""})

    async def send_events(
        self, events: AsyncIterator[bytes], headers: dict[str, str], error_body: ErrorBody
    ) -> None:
        """An error after the first byte becomes the last event, so that a broken answer never looks whole."""
        self.responding = True
        headers = {**headers, "content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        last = b""
        try:
            async for event in events:
                await self._send(
                    {"type": "http.response.body", "body": b"data: %b\n\n" % event, "more_body": True}
                )
        except Exception as error:
            last = b"data: %b\n\n" % to_json(error_body(as_request_error(error)))
        await self._send({"type": "http.response.body", "body": last})

    async def _read(self, limit: int, too_large: TooLarge) -> bytes:
        timeout_s = self.gateway.settings.file.limits.upload_timeout
        chunks, size_bytes, more = [], 0, True
        try:
            while more:
                overall_s = self.arrived_at + size_bytes / _MIN_UPLOAD_BYTES_PER_SECOND - time.monotonic()
                async with asyncio.timeout(timeout_s + min(overall_s, 0)):
                    message = await self._receive()
                if message["type"] == "http.disconnect":
                    raise Invalid("the client left before it had sent the whole body")
                chunks.append(chunk := message.get("body", b""))
                more = message.get("more_body", False)
                self._body_ended = not more
                size_bytes += len(chunk)
                self._uploads.size_bytes += len(chunk)
                if size_bytes > limit:
                    raise too_large
                # Small requests get through however many large ones are arriving.
                if size_bytes > _INLINE_BYTES and self._uploads.size_bytes > _UPLOADS_AT_ONCE * limit:
                    raise QueueFull("too many large uploads are under way", retry_after_s=1)
        except TimeoutError:
            raise UploadStalled(
                f"the upload stalled after {size_bytes} bytes; the limit is {timeout_s:g} s"
            ) from None
        finally:
            self._uploads.size_bytes -= size_bytes
        return b"".join(chunks)

    async def _cancel_on_disconnect(self, handler: asyncio.Task[Any]) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        handler.cancel()


Handler = Callable[[Exchange], Awaitable[None]]
# Each route's methods, path and handler.
Routes = list[tuple[str, str, Handler]]


class Endpoint:
    """An ASGI application around one handler."""

    def __init__(self, gateway: Gateway, uploads: Uploads, handler: Handler, error_body: ErrorBody) -> None:
        self._gateway, self._uploads, self._handler, self._error_body = (
            gateway,
            uploads,
            handler,
            error_body,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._gateway, self._uploads, scope, receive, send)
        try:
            await self._handler(exchange)
        except asyncio.CancelledError:
            if not (exchange.watcher and exchange.watcher.done()):
                raise
        except Exception as failure:
            if not exchange.responding:
                await self._refuse(exchange, failure)
        finally:
            if exchange.watcher:
                exchange.watcher.cancel()

    async def _refuse(self, exchange: Exchange, failure: Exception) -> None:
        error = as_request_error(failure)
        if exchange.method == "POST" and not exchange.counted:
            error = self._gateway.pipeline.turned_away(error, exchange.tenant, exchange.path.get("model", ""))
        headers = {"retry-after": error.retry_after} if error.retry_after else {}
        if error.http_status == 401:
            headers["www-authenticate"] = "Bearer"
        if error.http_status == 408:
            headers["connection"] = "close"
        await exchange.refuse(to_json(self._error_body(error)), error.http_status, headers)
