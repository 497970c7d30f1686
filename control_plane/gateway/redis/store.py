"""The Redis or Valkey that gateways share. While it is away, every call answers None at once."""

import asyncio
import logging
import secrets
from importlib.resources import files
from typing import Any

import redis.asyncio
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

# The digit is the version of what is stored.
_NAMESPACE = "{headway:1}:"
_TIMEOUT_S = 1.0
_log = logging.getLogger(__name__)
Argument = str | bytes | int | float


class SharedStore:
    def __init__(self, url: str) -> None:
        self.identity = secrets.token_hex(6)
        self.is_up = False
        self._client = redis.asyncio.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            # A script that may have run must not run twice.
            retry=redis.asyncio.retry.Retry(NoBackoff(), 0),
        )
        self._script = (files(__package__) / "store.lua").read_text()
        self._digest = ""
        self._has_complained = False
        self._pending: list[tuple[tuple[Argument, ...], asyncio.Future[Any]]] = []
        self._sending: asyncio.Task[None] | None = None

    def run(self, operation: str, key: str, *arguments: Argument) -> asyncio.Future[Any]:
        """Runs a function of the script, atomically and in order. It need not be awaited."""
        result: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        if not self.is_up:
            result.set_result(None)
            return result
        keys = _NAMESPACE + key, f"{_NAMESPACE}{key}:index"
        self._pending.append(((*keys, operation, *arguments), result))
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send_pending())
        return result

    async def connect(self) -> None:
        try:
            self._digest = await self._client.script_load(self._script)
        except (RedisError, OSError) as error:
            self._lose(error)
            return
        if self._has_complained:
            _log.info("Redis answers again, so quotas and the cache are shared")
        self.is_up, self._has_complained = True, False

    async def close(self) -> None:
        if self._sending:
            await self._sending
        await self._client.aclose()

    async def _send_pending(self) -> None:
        while self._pending:
            batch, self._pending = self._pending, []
            answers: list[Any] = [None] * len(batch)
            try:
                if self.is_up:
                    async with self._client.pipeline(transaction=False) as pipeline:
                        for arguments, _ in batch:
                            pipeline.execute_command("EVALSHA", self._digest, 2, *arguments)
                        answers = await pipeline.execute()
            except (RedisError, OSError) as error:
                self._lose(error)
            for (_, result), answer in zip(batch, answers, strict=True):
                if not result.done():
                    result.set_result(answer)

    def _lose(self, error: Exception) -> None:
        self.is_up = False
        if not self._has_complained:
            # Only the kind is told: the message could quote a password, or a cached answer.
            _log.warning(
                "Redis is not usable (%s); this gateway goes on with its own limits and cache",
                type(error).__name__,
            )
        self._has_complained = True
