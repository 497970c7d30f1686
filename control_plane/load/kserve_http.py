"""A client for KServe's `infer` over HTTP/1.1, lean enough to send many thousands of requests a second."""

import asyncio
import json
import resource
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self
from urllib.parse import quote

import httptools
from tritonclient.grpc import service_pb2

from control_plane.errors import HeadwayError
from control_plane.model_contract.error_tags import ErrorTag, tagged

MAX_CONNECTIONS = 4096
# With more requests open at once, Triton 2.51's own HTTP port loses some of their answers.
TRITON_CONNECTIONS = 256
# More at once could overflow the server's backlog, and each that did would wait a second.
_MAX_CONNECTING = 32
_QUOTED_BYTES = 600
# Why a request failed, or None.
Answer = asyncio.Future[str | None]


def http_request(encoded: bytes, headers: Iterable[tuple[str, str]] = ()) -> bytes:
    """The same request as an encoded `ModelInferRequest`, with binary tensors both ways."""
    request = service_pb2.ModelInferRequest.FromString(encoded)
    tensors = list(request.raw_input_contents)
    inputs = [
        {"name": own.name, "datatype": own.datatype, "shape": list(own.shape)}
        | {"parameters": {"binary_data_size": len(raw)}}
        for own, raw in zip(request.inputs, tensors, strict=True)
    ]
    parameters = {key: value.ListFields()[0][1] for key, value in request.parameters.items()}
    head = json.dumps({"inputs": inputs, "parameters": parameters | {"binary_data_output": True}}).encode()
    lines = [
        f"POST /v2/models/{quote(request.model_name, safe='')}/infer HTTP/1.1",
        "host: localhost",
        f"content-length: {len(head) + sum(map(len, tensors))}",
        f"inference-header-content-length: {len(head)}",
        *(f"{name}: {value}" for name, value in headers),
    ]
    return b"".join(["\r\n".join(lines).encode(), b"\r\n\r\n", head, *tensors])


def allow_connections() -> int:
    """How many a process may have. Its limit on open files is raised, also for children started later."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard // 2


class HttpPool:
    """A connection carries one request at a time. With none free, a request takes the next that is."""

    def __init__(self, address: str, warm_connections: int, max_connections: int) -> None:
        host, _, port = address.rpartition(":")
        self._address, self._host, self._port = address, host.strip("[]"), int(port)
        self._limit = min(max_connections, allow_connections())
        self._warm = min(warm_connections, self._limit)
        self._loop = asyncio.get_running_loop()
        self._open: set[_Connection] = set()
        # They take turns, which spreads the load over a gateway's workers and lets none time out.
        self._idle: deque[_Connection] = deque()
        self._waiting: deque[tuple[bytes, Answer]] = deque()
        self._connecting: set[asyncio.Task[Any]] = set()

    async def __aenter__(self) -> Self:
        try:
            for _ in range(self._warm):
                await self._connect()
        except OSError:
            await self.__aexit__()
            raise HeadwayError(f"no server answers at {self._address}") from None
        return self

    async def __aexit__(self, *_: object) -> None:
        self._waiting.clear()
        for task in self._connecting:
            task.cancel()
        await asyncio.gather(*self._connecting, return_exceptions=True)
        for connection in list(self._open):
            connection.transport.abort()

    def send(self, request: bytes) -> Answer:
        answer: Answer = self._loop.create_future()
        if self._idle:
            self._idle.popleft().send(request, answer)
        else:
            self._waiting.append((request, answer))
            self._grow()
        return answer

    def take_free(self, connection: "_Connection") -> None:
        self._open.add(connection)
        while self._waiting:
            request, answer = self._waiting.popleft()
            if not answer.done():
                connection.send(request, answer)
                return
        self._idle.append(connection)

    def take_lost(self, connection: "_Connection") -> None:
        self._open.discard(connection)
        with suppress(ValueError):
            self._idle.remove(connection)
        self._grow()

    async def _connect(self) -> None:
        await self._loop.create_connection(lambda: _Connection(self), self._host, self._port)

    def _grow(self) -> None:
        while len(self._connecting) < min(len(self._waiting), _MAX_CONNECTING, self._limit - len(self._open)):
            self._connecting.add(task := self._loop.create_task(self._connect()))
            task.add_done_callback(self._connected)

    def _connected(self, task: asyncio.Task[Any]) -> None:
        self._connecting.discard(task)
        if not task.cancelled() and (error := task.exception()) and self._waiting:
            _settle(self._waiting.popleft()[1], f"cannot connect: {error}")
        self._grow()


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, pool: HttpPool) -> None:
        self._pool, self._parser = pool, httptools.HttpResponseParser(self)
        self._answer: Answer | None = None
        self._body = b""

    def send(self, request: bytes, answer: Answer) -> None:
        self._answer, self._body = answer, b""
        self.transport.write(request)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._pool.take_free(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            _settle(self._answer, "the answer is not HTTP")
            self.transport.abort()

    def on_body(self, body: bytes) -> None:
        if len(self._body) < _QUOTED_BYTES:
            self._body += body

    def on_message_complete(self) -> None:
        if not (answer := self._answer):
            self.transport.abort()
            return
        status, self._answer = self._parser.get_status_code(), None
        _settle(answer, None if status == 200 else _error(status, self._body))
        if self._parser.should_keep_alive():
            self._pool.take_free(self)
        else:
            self.transport.close()

    def connection_lost(self, error: Exception | None) -> None:
        _settle(self._answer, "the server closed the connection")
        self._pool.take_lost(self)


def _settle(answer: Answer | None, error: str | None) -> None:
    if answer and not answer.done():
        answer.set_result(error)


def _error(status: int, body: bytes) -> str:
    said = body[:_QUOTED_BYTES].decode(errors="replace")
    with suppress(ValueError, LookupError, TypeError):
        said = json.loads(body)["error"]
    # A trial's gateway has no quotas, so it gives this status only when it sheds load.
    return tagged(f"HTTP 429: {said}", ErrorTag.WOULD_MISS) if status == 429 else f"HTTP {status}: {said}"
