"""Calls in both directions between the primary and a worker. Both ends are Headway's, so they are pickles."""

import asyncio
import contextlib
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable
from typing import Any, Self

from control_plane.gateway.errors import Unavailable

Handlers = dict[str, Callable[..., Awaitable[Any]]]
_READ_BYTES = 2**20


class Disconnected(Unavailable):
    def __init__(self, message: str = "a process of the gateway has stopped") -> None:
        super().__init__(message, retry_after_s=1)


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}

    @classmethod
    async def over(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=_READ_BYTES))

    async def call(self, method: str, *arguments: object) -> Any:
        """Cancelling it cancels the other end's work."""
        if self._writer.is_closing():
            raise Disconnected
        number = self.notify(method, *arguments)
        answer = self._awaited[number] = asyncio.get_running_loop().create_future()
        try:
            return await answer
        except asyncio.CancelledError:
            self._send("cancel", number, None)
            raise
        finally:
            del self._awaited[number]

    def notify(self, method: str, *arguments: object) -> int:
        """Calls begin at the other end in the order made."""
        self._send("call", number := next(self._numbers), (method, arguments))
        return number

    async def serve(self, handlers: Handlers) -> None:
        """Until either end closes it."""
        try:
            with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(8))
                    self._receive(handlers, *pickle.loads(await self._reader.readexactly(size)))
        finally:
            self.close()
            for task in self._answering.values():
                task.cancel()
            for answer in self._awaited.values():
                if not answer.done():
                    answer.set_exception(Disconnected())

    def close(self) -> None:
        self._writer.close()

    def _receive(self, handlers: Handlers, kind: str, number: int, content: Any) -> None:
        if kind == "call":
            task = asyncio.create_task(self._answer(number, handlers[content[0]], content[1]))
            self._answering[number] = task
            task.add_done_callback(lambda _: self._answering.pop(number))
        elif kind == "cancel":
            if number in self._answering:
                self._answering[number].cancel()
        elif (answer := self._awaited.get(number)) and not answer.done():
            (answer.set_result if kind == "returned" else answer.set_exception)(content)

    async def _answer(self, number: int, handler: Callable[..., Awaitable[Any]], arguments: Any) -> None:
        try:
            self._send("returned", number, await handler(*arguments))
        except Exception as error:
            self._send("raised", number, error)

    def _send(self, kind: str, number: int, content: object) -> None:
        if not self._writer.is_closing():
            message = pickle.dumps((kind, number, content))
            self._writer.write(len(message).to_bytes(8) + message)
