"""Tenants' quotas across gateways. Each gateway also keeps its own count, which stands if Redis goes."""

import itertools
from collections import defaultdict

from control_plane.gateway.auth import Tenant
from control_plane.gateway.redis.store import SharedStore
from control_plane.scheduling.admission.quota import Exceeded

# A request's place among `max_concurrent` is freed this long after its gateway last spoke for it.
LEASE_S = 5
_LEASES_PER_CALL = 1000
_SETTINGS = ("requests_per_minute", "tokens_per_minute", "max_concurrent")


class SharedQuotas:
    def __init__(self, store: SharedStore) -> None:
        self._store = store
        self._open: defaultdict[str, set[str]] = defaultdict(set)
        self._numbers = itertools.count()

    async def take(self, tenant: Tenant, tokens: int) -> "Lease | Exceeded | None":
        if not any(limits := tenant.quota.limits):
            return None
        lease = Lease(self, tenant, tokens, f"{self._store.identity}:{next(self._numbers)}")
        try:
            short = await self._store.run(
                "take", f"quota:{tenant.name}", *limits, tokens, LEASE_S, lease.name
            )
        except BaseException:
            lease.end(tokens)
            raise
        if short:
            return Exceeded(_SETTINGS[short[0] - 1], limits[short[0] - 1], float(short[1]))
        # Only now, or a renewal could give a refused request a place.
        self._open[tenant.name].add(lease.name)
        lease.is_paid = short is not None
        return lease

    def renew(self) -> None:
        for tenant, leases in self._open.items():
            remaining = iter(leases)
            while some := list(itertools.islice(remaining, _LEASES_PER_CALL)):
                self._store.run("renew", f"quota:{tenant}", LEASE_S, *some)

    def settle(self, tenant: Tenant, lease: str, requests: int, tokens: int) -> None:
        self._open[tenant.name].discard(lease)
        self._store.run("settle", f"quota:{tenant.name}", *tenant.quota.limits[:2], requests, tokens, lease)


class Lease:
    def __init__(self, quotas: SharedQuotas, tenant: Tenant, tokens: int, name: str) -> None:
        self.name, self.is_paid = name, False
        self._quotas, self._tenant, self._tokens = quotas, tenant, tokens

    def end(self, used_tokens: int | None) -> None:
        """None is for a request that was refused."""
        owed = (-1, -self._tokens) if used_tokens is None else (0, used_tokens - self._tokens)
        self._quotas.settle(self._tenant, self.name, *(owed if self.is_paid else (0, 0)))
