"""The one path of every inference request, whichever protocol it came by."""

import asyncio
import contextlib
import math
import time
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from control_plane.gateway.auth import Caller, Callers, Tenant
from control_plane.gateway.errors import RequestError, Unavailable, as_request_error
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.model import Model
from control_plane.gateway.pipeline.accounting import Account, Telemetry, refuse_if_short, too_late
from control_plane.gateway.pipeline.fallback import Router
from control_plane.gateway.redis.sharing import Sharing
from control_plane.gateway.requests.cache import Cache, CacheKey
from control_plane.gateway.requests.execution import Execution, Reply
from control_plane.gateway.requests.request import Builder, Work
from control_plane.gateway.telemetry.metrics import Metrics
from control_plane.gateway.telemetry.recent import RecentRequests
from control_plane.gateway.telemetry.recorder import Recorder
from control_plane.gateway.telemetry.tracing import Tracer
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.scheduling.control.observations import RequestRecord
from control_plane.spec.gateway import GatewayConfig


class Pipeline:
    def __init__(
        self,
        config: GatewayConfig,
        fleet: Fleet,
        repository: Path | None,
        only: frozenset[str],
        recorder: Recorder | None,
    ) -> None:
        self.config = config
        self.fleet = fleet
        self.callers = Callers(config)
        self.catalog = Catalog(fleet, config, repository, only)
        self.cache = Cache(config.file.cache) if config.file.cache else None
        self.sharing = Sharing(config.file.redis.get_secret_value()) if config.file.redis else None
        self.metrics = Metrics(fleet, self.catalog)
        self.observer = RecentRequests()
        # Why the settings file was last refused, if it was.
        self.settings_error = ""
        self.draining = False
        self._last_request_at = -math.inf
        self._books = Telemetry(self.metrics, self.observer, Tracer(config.file.tracing), recorder)
        self._router = Router(config, fleet, self.catalog)
        self._open_replies: set[Reply] = set()
        gauge = self.metrics.gauge
        gauge("open_requests", "Requests queued or under way", lambda: self.open_requests)
        gauge(
            "cache_bytes", "Size of this gateway's cache", lambda: self.cache.size_bytes if self.cache else 0
        )
        gauge(
            "settings_valid", "Whether the settings file was last read well", lambda: not self.settings_error
        )
        if sharing := self.sharing:
            gauge("redis_up", "Whether quotas and the cache are being shared", lambda: sharing.store.is_up)

    @property
    def open_requests(self) -> int:
        return len(self._open_replies)

    @property
    def last_traffic_at(self) -> float:
        """When a client's request for a known model last came or ended; now, if one is open."""
        return time.monotonic() if self._open_replies else self._last_request_at

    async def reconfigure(self, config: GatewayConfig) -> None:
        """Requests under way go on, and what tenants have spent stays spent."""
        if config.file.cache != self.config.file.cache:
            self.cache = Cache(config.file.cache) if config.file.cache else None
        self.config, self.callers = config, Callers(config, self.callers)
        self._router.reconfigure(config)
        self.fleet.reconfigure(config.file)
        await self.catalog.reconfigure(config)

    async def reloaded(self, name: str) -> None:
        await self.catalog.refresh(reloaded=name)
        for model in list(self.catalog.models.values()):
            if self.sharing and name in (model.info.name, *model.info.needs):
                await self.sharing.cache.clear(model.info.name, None)

    async def clear_cache(self, model: str | None, tenant: str | None) -> int:
        cleared = self.cache.clear(model, tenant) if self.cache else 0
        return cleared + (await self.sharing.cache.clear(model, tenant) if self.sharing else 0)

    async def model(self, name: str) -> Model:
        # A model that has been unloaded is still known, and its fallbacks can stand in for it.
        return (self._router.has_fallback(name) and self.catalog.models.get(name)) or await self.catalog.get(
            name
        )

    async def submit(self, caller: Caller, model_name: str, build: Builder) -> Reply:
        """Raises if the request is refused before it is queued; later errors come from the reply."""
        if self.draining:
            raise Unavailable("the gateway is shutting down", retry_after_s=1)
        if model_name in self.catalog.models:
            self._last_request_at = time.monotonic()
        # Before any tokenizing, so that a tenant over its quota costs the others nothing.
        refuse_if_short(caller.tenant, caller.tenant.quota.shortfall(1, time.monotonic()), 1)
        left_s = caller.deadline_at - time.monotonic()
        try:
            async with asyncio.timeout(left_s) if left_s < math.inf else contextlib.nullcontext():
                model = await self.model(model_name)
                work = await build(model, model)
        except TimeoutError:
            raise too_late(caller) from None
        if work.too_long and not self._router.has_fallback(model_name):
            raise work.too_long
        key = self._cache_key(caller, model, work)
        epoch = found = lease = None
        if self.sharing:
            epoch, found = await self.sharing.cache.find(key) if key else (None, None)
            # Nothing may be awaited after this, or a cancelled request would keep its lease.
            lease = await self.sharing.quotas.take(caller.tenant, work.expected_tokens)
        account = Account(caller, model, work, self._books, lease)

        def close(reply: Reply, error: RequestError | None) -> None:
            self._open_replies.discard(reply)
            self._last_request_at = time.monotonic()
            account.close(reply, error)

        account.cacheable = key is not None
        if self.cache and key and not found:
            if epoch is not None:
                # What it kept while Redis was away would not hear of another gateway's clear.
                self.cache.forget_answers()
            found = self.cache.find(key, time.monotonic()) or self.cache.find_in_flight(key, caller.sla.name)
        if found:
            reply = Reply(found, "hit" if found.ended else "shared", account.saw, close)
        else:
            flight = Execution(
                work.source(model_name),
                caller.sla.name,
                self.cache.max_bytes if self.cache and key else 0,
            )
            execution = self._router.run(flight, caller, model, work, build, account.trace_metadata)
            self._start(flight, execution, key, epoch)
            reply = Reply(flight, "miss", account.saw, close)
        if reply.flight.ended:
            reply.end(None)
        if not reply.ended:
            self._open_replies.add(reply)
        account.watch_deadline(reply)
        return reply

    def turned_away(
        self, failure: BaseException, tenant: Tenant | None, caller: Caller | None, model: str
    ) -> RequestError:
        """Counts a request that was refused before it had a reply."""
        error = as_request_error(failure)
        known_model = model if model in self.catalog.models else ""
        labels = (known_model, caller.sla.name if caller else "", tenant.name if tenant else "")
        self.metrics.refused(labels, error.reason)
        self.metrics.series("requests", *labels, "refused").inc()
        if known_model and error.http_status == 400:
            now = time.monotonic()
            self.observer.note(model, RequestRecord(now, now, labels[1], error.reason, None))
        return error

    async def drain(self, timeout_s: float) -> None:
        """Refuses new requests, and gives those under way this long to finish."""
        self.draining = True
        ends_at = time.monotonic() + timeout_s
        try:
            while self._open_replies and time.monotonic() < ends_at:
                await asyncio.sleep(0.02)
        finally:
            for reply in list(self._open_replies):
                reply.end(
                    Unavailable("the gateway shut down before the answer was complete", retry_after_s=1)
                )

    async def close(self) -> None:
        await self._router.close()
        await self.fleet.close()
        if self.sharing:
            await self.sharing.store.close()
        await asyncio.to_thread(self._books.tracer.close)

    def _cache_key(self, caller: Caller, model: Model, work: Work) -> CacheKey | None:
        name = model.info.name
        if not self.cache or caller.skips_cache or not self.config.file.model(name).cache:
            return None
        if not all(part.deterministic for part in work.parts):
            return None
        # A config on probation must be judged by its own answers, and they must not outlast it.
        if any(name in each.on_probation for each in self.fleet.replicas):
            return None
        return CacheKey(caller.tenant.name, name, model.load, model.info.fingerprint, work.digest())

    def _start(
        self,
        flight: Execution,
        execution: Coroutine[Any, Any, None],
        key: CacheKey | None,
        epoch: bytes | None,
    ) -> None:
        if not (key and (cache := self.cache)):
            flight.start(execution)
            return
        cache.begin(key, flight)

        def keep(succeeded: bool) -> None:
            # A fallback's answer is not kept: the next caller should get the model that they ask for.
            is_wanted = succeeded and flight.source.model == key.model
            cache.end(key, flight, is_wanted and epoch is None, time.monotonic())
            if is_wanted and self.sharing and epoch is not None:
                self.sharing.cache.store(key, flight, epoch, cache.settings)

        flight.start(execution, keep)
