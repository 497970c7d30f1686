"""What a gateway shares with the others, and the heartbeat that keeps its part alive."""

import asyncio
from collections.abc import Callable

from control_plane.gateway.redis.cache import SharedCache
from control_plane.gateway.redis.quotas import LEASE_S, SharedQuotas
from control_plane.gateway.redis.store import SharedStore

_HEARTBEAT_S, _LOCK_S = 1.0, 10


class Sharing:
    def __init__(self, url: str) -> None:
        self._store = SharedStore(url)
        self.quotas = SharedQuotas(self._store)
        self.cache = SharedCache(self._store)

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
            await self.cache.catch_up()
            # Also how an idle gateway learns that Redis has gone.
            await self.total("gateways", 1)

    async def total(self, name: str, amount: float) -> float:
        """Of this gateway's amount and the latest of each other one that lives."""
        total = await self._store.run("pool", f"total:{name}", LEASE_S, self._store.identity, amount)
        return amount if total is None else float(total)

    async def lock(self, name: str) -> bool:
        """Takes it or renews it. While Redis is away, it is always granted."""
        return bool(await self._store.run("lock", name, _LOCK_S, self._store.identity) != 0)

    def unlock(self, name: str) -> None:
        self._store.run("unlock", name, self._store.identity)

    async def exchange(self, name: str, revision: int, dump: Callable[[], bytes]) -> bytes | None:
        """Stores this gateway's document if it is the newer, or returns the stored one if that is."""
        stored = await self._store.run("exchange", name, revision, b"")
        if stored and stored[0] < revision:
            await self._store.run("exchange", name, revision, dump())
        return stored[1] if stored and stored[0] > revision else None
