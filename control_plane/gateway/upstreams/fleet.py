"""The replicas: found by name, probed, ejected when dead or frozen, and taken back when they recover."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

from control_plane.gateway.errors import DeadlinePassed, RequestError, Unavailable, Unsupported
from control_plane.gateway.upstreams.hangs import HangFinder
from control_plane.gateway.upstreams.openai.refusals import KeyRefused
from control_plane.gateway.upstreams.replica import SHARED, Replica, ReplicaAddress
from control_plane.scheduling.admission.routing import RetryBudget
from control_plane.spec.gateway import GatewayFile
from control_plane.triton.connection import Address

MAX_REPLICAS = 256
_PROBE_S, _RESOLVE_S = 0.5, 3.0
# With nowhere else to go, a slow answer is better than none, and `hang_timeout` applies instead.
_FROZEN_AFTER_S = 2.0
_log = logging.getLogger(__name__)
Resolver = Callable[[str], Awaitable[list[str]]]


async def resolve_by_dns(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    # A machine with an address of each family is one replica.
    family = min(entry[0] for entry in found)
    return sorted({str(entry[4][0]) for entry in found if entry[0] == family})


class Fleet:
    def __init__(
        self, addresses: Sequence[ReplicaAddress], file: GatewayFile, resolve: Resolver = resolve_by_dns
    ) -> None:
        self.replicas: list[Replica] = []
        self.retries = RetryBudget()
        self.has_reservations = bool(file.reserved)
        # Called before a replica takes requests, to learn what it serves; and after any change.
        self.inspect: Callable[[Replica], Awaitable[None]] | None = None
        self.changed: Callable[[], None] = lambda: None
        # None in a primary, which is told by its workers.
        self.hang_finder: HangFinder | None = HangFinder()
        self.named, self._file, self._resolve = list(addresses), file, resolve
        self._watches: dict[Replica, asyncio.Task[None]] = {}

    @property
    def up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_up]

    @property
    def has_triton(self) -> bool:
        return any(named.is_triton for named in self.named)

    def reachable(self) -> list[Replica]:
        """Those that are up. If none is, those that would say so at once, since one may be back already."""
        if replicas := self.up or [replica for replica in self.replicas if not replica.is_frozen]:
            return replicas
        raise Unavailable("no replica answers", retry_after_s=1)

    def tritons(self) -> list[Replica]:
        """Those of `reachable` that can be asked what only a Triton knows."""
        if not self.has_triton:
            raise Unsupported("this gateway has no Triton behind it, only OpenAI-compatible servers")
        own = [replica for replica in self.replicas if replica.is_triton and not replica.is_frozen]
        if not own:
            raise Unavailable("Triton is not available: no replica answers", retry_after_s=1)
        return [replica for replica in own if replica.is_up] or own

    def reconfigure(self, file: GatewayFile) -> None:
        self._file, self.has_reservations = file, bool(file.reserved)
        for replica in self.replicas:
            names = {replica.name, replica.named.name}
            pools = (n for n, pool in enumerate(file.reserved, 1) if names.intersection(pool.replicas))
            replica.pool = next(pools, SHARED)

    def pools_for(self, tenant: str, sla: str) -> list[int]:
        """Its reserved ones come first."""
        if not self._file.reserved:
            return [SHARED]
        return [*(n for n, pool in enumerate(self._file.reserved, 1) if pool.covers(tenant, sla)), SHARED]

    def has_hung(self, model: str) -> bool:
        """On every replica that has it."""
        holders = [replica for replica in self.replicas if replica.is_up and model in replica.models]
        return bool(holders) and all(replica.has_hung(model) for replica in holders)

    def leave_out(self, replica: Replica, model: str, trouble: str) -> bool:
        """Until a request that is sent to try it succeeds. Not if its requests have nowhere else to go."""
        others = [
            other for other in self.replicas if other is not replica and other.pool in (replica.pool, SHARED)
        ]
        if not any(other.serves(model) for other in others):
            return False
        if model not in replica.hung:
            _log.warning("%s on %s %s, so the other replicas get its requests", model, replica.name, trouble)
        replica.hung[model] = time.monotonic() + self._file.limits.hang_timeout
        self.changed()
        return True

    async def start(self) -> None:
        await self._discover()
        await asyncio.gather(*(self._probe(replica) for replica in self.replicas))

    async def replace(self, triton: ReplicaAddress) -> None:
        """For the gateway's own Triton, which has new ports after a restart."""
        self.named = [triton, *(named for named in self.named if not named.is_triton)]
        earlier = [replica for replica in self.replicas if replica.is_triton]
        self.replicas = [replica for replica in self.replicas if not replica.is_triton]
        await self.start()
        for replica in earlier:
            await self._drop(replica)

    async def keep_current(self) -> None:
        resolves_at = time.monotonic() + _RESOLVE_S
        while True:
            if time.monotonic() >= resolves_at:
                await self._discover()
                resolves_at = time.monotonic() + _RESOLVE_S
            for replica in self.replicas.copy():
                if replica.is_leaving and replica.is_idle:
                    await self._drop(replica)
                elif replica not in self._watches:
                    self._watches[replica] = asyncio.create_task(self._watch(replica))
                elif self._watches[replica].done():
                    self._watches[replica].result()
            if self.hang_finder:
                if self.hang_finder.look(self.replicas, self._file.limits.hang_timeout):
                    self.changed()
                self._leave_out_silent_models()
            await asyncio.sleep(_PROBE_S)

    async def close(self) -> None:
        if self.hang_finder:
            self.hang_finder.close()
        for replica in self.replicas.copy():
            await self._drop(replica)

    async def _drop(self, replica: Replica) -> None:
        self.replicas = [other for other in self.replicas if other is not replica]
        if watch := self._watches.pop(replica, None):
            watch.cancel()
        await replica.upstream.close()

    async def _discover(self) -> None:
        for named in self.named:
            own = [replica for replica in self.replicas if replica.named == named]
            try:
                found = await self._expand(named)
            except (OSError, UnicodeError) as error:
                # A name that fails to resolve says nothing of the replicas, whose probes will.
                _log.debug("cannot resolve %s: %s", named.address.host, error)
                continue
            for replica in own:
                replica.is_leaving = replica.address not in [one.address for one in found]
            known = {replica.name for replica in self.replicas}
            new = [one for one in found if one.name not in known]
            self.replicas = self.replicas + [Replica(named, one) for one in new[: MAX_REPLICAS - len(known)]]
        self.reconfigure(self._file)
        self.changed()

    async def _expand(self, named: ReplicaAddress) -> list[ReplicaAddress]:
        address = named.address
        with contextlib.suppress(ValueError):
            ipaddress.ip_address(address.host)
            return [named]
        if address.host == "localhost":
            return [named]
        name = (address.certified_name or address.host) if address.tls else ""
        found = [replace(address, host=h, certified_name=name) for h in await self._resolve(address.host)]
        return [replace(named, address=one, metrics_url=_metrics_url(named, one)) for one in found]

    async def _watch(self, replica: Replica) -> None:
        while True:
            await self._probe(replica)
            await asyncio.sleep(_PROBE_S / 10)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(replica.suspected.wait(), _PROBE_S)

    async def _probe(self, replica: Replica) -> None:
        replica.suspected.clear()
        is_last = self.up == [replica]
        timeout_s = self._file.limits.hang_timeout if is_last else _FROZEN_AFTER_S
        try:
            if not await _is_live(replica, timeout_s):
                self._eject(replica, "it is shutting down")
            elif replica.trouble:
                await self._take_back(replica)
        except RequestError as error:
            is_silent = isinstance(error, DeadlinePassed)
            # If all fell silent at once, the last is asked again, with a longer timeout.
            if is_silent and not is_last and self.up == [replica]:
                return
            replica.is_frozen = is_silent
            self._eject(replica, _trouble(replica, error))
            if replica.is_frozen:
                replica.upstream.abandon()

    async def _take_back(self, replica: Replica) -> None:
        if self.inspect:
            await self.inspect(replica)
        if replica.joins:
            _log.info("the replica at %s answers again", replica.name)
        replica.trouble, replica.is_frozen, replica.joins = "", False, replica.joins + 1
        for model, load in replica.loads.items():
            replica.forget_hang(model)
            load.forget_prefixes()
        self.changed()

    def _eject(self, replica: Replica, trouble: str) -> None:
        was_up, replica.trouble = not replica.trouble, trouble
        if was_up:
            _log.warning("the replica at %s gets no more requests: %s", replica.name, trouble)
            self.changed()

    def _leave_out_silent_models(self) -> None:
        since = time.monotonic() - self._file.limits.hang_timeout
        for replica in self.replicas:
            for model in replica.silent:
                if model in replica.hung and not replica.loads[model].rows:
                    continue
                # The request that tries it again has a whole timeout of its own, and puts off the next.
                is_due = model not in replica.hung or replica.is_silent_since(model, since)
                if self.leave_out(replica, model, "has hung") and is_due and not self.retries.is_spent:
                    replica.upstream.abandon(model)


def _trouble(replica: Replica, error: RequestError) -> str:
    if replica.is_frozen:
        return "it is frozen"
    if isinstance(error, KeyRefused):
        return "it refuses the gateway's key"
    if not replica.is_triton and error.http_status == 404:
        return "it has no /models under its URL, which should end in /v1"
    return "it is not reachable"


async def _is_live(replica: Replica, timeout_s: float) -> bool:
    """Asked twice, since a stall of the gateway itself can outlast one deadline."""
    with contextlib.suppress(DeadlinePassed):
        return await replica.upstream.is_live(timeout_s / 2)
    return await replica.upstream.is_live(timeout_s / 2)


def _metrics_url(named: ReplicaAddress, found: Address) -> str | None:
    parts = urlsplit(named.metrics_url or "")
    if parts.hostname != named.address.host.lower():
        return named.metrics_url
    return parts._replace(netloc=replace(found, port=parts.port or 80).target).geturl()
