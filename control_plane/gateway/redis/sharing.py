"""What a gateway shares with the others, and the heartbeat that keeps its part alive."""

import asyncio

from control_plane.gateway.redis.cache import SharedCache
from control_plane.gateway.redis.quotas import LEASE_S, SharedQuotas
from control_plane.gateway.redis.store import SharedStore

_HEARTBEAT_S = 1.0


class Sharing:
    def __init__(self, url: str) -> None:
        self.store = SharedStore(url)
        self.quotas = SharedQuotas(self.store)
        self.cache = SharedCache(self.store)

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            if not self.store.is_up:
                await self.store.connect()
            self.quotas.renew()
            await self.cache.catch_up()
            # Also how an idle gateway learns that Redis has gone.
            await self.total("gateways", 1)

    async def total(self, name: str, amount: float) -> float:
        """Of this gateway's amount and the latest of each other one that lives."""
        total = await self.store.run("pool", f"total:{name}", LEASE_S, self.store.identity, amount)
        return amount if total is None else float(total)
