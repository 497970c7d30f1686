"""Bounds the memory of the gRPC messages that are arriving.

gRPC tells a message's size only once it holds all of it, so the growth of the process stands in for that.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import grpc
import psutil

from control_plane.gateway.frontends.exchange import UPLOADS_AT_ONCE
from control_plane.gateway.gateway import Gateway

# A small message has arrived before the next look.
_LOOK_S = 0.02
Context = Any


class GrpcUploads:
    def __init__(self, gateway: Gateway, refuse: Callable[[Context], Coroutine[Any, Any, None]]) -> None:
        """`refuse` aborts a call, which ends its read. To cancel a read would free what gRPC writes to."""
        self._gateway, self._refuse, self._process = gateway, refuse, psutil.Process()
        # The oldest first, and whether the last look saw it.
        self._arriving: dict[Context, bool] = {}
        self._refusals: dict[Context, asyncio.Task[None]] = {}
        self._is_watching = False

    async def read(self, context: Context) -> bytes:
        """A call's only message."""
        self._arriving[context] = False
        if not self._is_watching:
            self._look_soon(None)
        try:
            message: bytes = await context.read()
        finally:
            if self._arriving.pop(context, None) is None:
                message = b""
                await self._refusals.pop(context)
        if message is grpc.aio.EOF:
            # The client has left, or gRPC itself has refused the message.
            raise asyncio.CancelledError
        return message

    def _look_soon(self, base_bytes: int | None) -> None:
        self._is_watching = True
        asyncio.get_running_loop().call_later(_LOOK_S, self._look, base_bytes)

    def _look(self, base_bytes: int | None) -> None:
        """`base_bytes` is what the process held when no large message was arriving."""
        self._is_watching = False
        if not self._arriving:
            return
        large = [context for context, was_seen in self._arriving.items() if was_seen]
        self._arriving = dict.fromkeys(self._arriving, True)
        held_bytes = self._process.memory_info().rss
        if base_bytes is None or not large:
            base_bytes = held_bytes
        if held_bytes - base_bytes > UPLOADS_AT_ONCE * self._gateway.settings.file.limits.max_body:
            for context in large[UPLOADS_AT_ONCE:]:
                del self._arriving[context]
                self._refusals[context] = asyncio.create_task(self._refuse(context))
        self._look_soon(base_bytes)
