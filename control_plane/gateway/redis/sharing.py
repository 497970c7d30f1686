"""What a gateway shares with the others, and the heartbeat that keeps its part alive."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from control_plane.gateway.models.leases import Board
from control_plane.gateway.redis.cache import SharedCache
from control_plane.gateway.redis.quotas import LEASE_S, SharedQuotas
from control_plane.gateway.redis.store import SharedStore

_HEARTBEAT_S, _LOCK_S = 1.0, 10
# A gateway that has not posted its claims for the second of these has lost them.
_POST_INTERVAL_S, _POST_KEPT_S = 0.01, 5


class Sharing:
    def __init__(self, url: str) -> None:
        self._store = SharedStore(url)
        self.quotas = SharedQuotas(self._store)
        self.cache = SharedCache(self._store)
        self._locks: set[str] = set()
        self.board = Board(self._post, _POST_INTERVAL_S)

    @property
    def is_up(self) -> bool:
        return self._store.is_up

    async def connect(self) -> None:
        await self._store.connect()

    async def close(self) -> None:
        await self._store.close()

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            if not self.is_up:
                await self.connect()
            self.quotas.renew()
            for name in self._locks:
                self._renew_lock(name)
            await self.cache.catch_up()
            # Also how an idle gateway learns that Redis has gone.
            await self.total("gateways", 1)

    async def total(self, name: str, amount: float) -> float:
        """Of this gateway's amount and the latest of each other one that lives."""
        others = await self._store.run("post", f"total:{name}", LEASE_S, self._store.identity, amount)
        return amount + sum(map(float, others or ()))

    @contextlib.asynccontextmanager
    async def locked(self, name: str) -> AsyncIterator[bool]:
        """Says whether it got the lock, which it then keeps. While Redis is away, it always does."""
        self._locks.add(name)
        try:
            if not (is_ours := bool(await self._renew_lock(name) != 0)):
                self._locks.remove(name)
            yield is_ours
        finally:
            self._locks.discard(name)
            self._store.run("unlock", name, self._store.identity)

    async def exchange(self, name: str, revision: int, dump: Callable[[], bytes]) -> bytes | None:
        """Stores this gateway's document if it is the newer, or returns the stored one if that is."""
        stored = await self._store.run("exchange", name, revision, b"")
        if stored and stored[0] < revision:
            await self._store.run("exchange", name, revision, dump())
        return stored[1] if stored and stored[0] > revision else None

    def _renew_lock(self, name: str) -> asyncio.Future[Any]:
        return self._store.run("lock", name, _LOCK_S, self._store.identity)

    async def _post(self, content: bytes) -> list[bytes] | None:
        posts: list[bytes] | None = await self._store.run(
            "post", "claims", _POST_KEPT_S, self._store.identity, content
        )
        return posts
