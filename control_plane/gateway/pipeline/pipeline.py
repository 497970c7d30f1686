"""The one path of every inference request, whichever protocol it came by."""

import asyncio
import contextlib
import math
import time
from collections.abc import Coroutine
from typing import Any

from control_plane.gateway.auth import Arrival, Caller, Tenant
from control_plane.gateway.errors import RequestError, Unavailable, as_request_error
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.model import Model
from control_plane.gateway.pipeline.accounting import Account, Telemetry, refuse_if_short, too_late
from control_plane.gateway.pipeline.dispatch import Dispatcher
from control_plane.gateway.pipeline.fallback import Builder, FallbackChain
from control_plane.gateway.redis.sharing import Sharing
from control_plane.gateway.requests.cache import Cache, CacheKey
from control_plane.gateway.requests.execution import Execution, Reply
from control_plane.gateway.requests.request import InferenceRequest
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.scheduling.control.observations import RequestRecord


class Pipeline:
    def __init__(
        self,
        settings: LiveSettings,
        fleet: Fleet,
        catalog: Catalog,
        telemetry: Telemetry,
        sharing: Sharing | None,
    ) -> None:
        self.draining = False
        self._settings, self._fleet, self._catalog = settings, fleet, catalog
        self._telemetry, self._sharing = telemetry, sharing
        self._fallbacks = FallbackChain(settings, catalog, Dispatcher(settings, fleet))
        self._cache: Cache | None = None
        self._last_request_at = -math.inf
        self._open_replies: set[Reply] = set()
        self.reconfigure()
        gauge = telemetry.metrics.gauge
        gauge("open_requests", "Requests queued or under way", lambda: self.open_requests)
        gauge(
            "cache_bytes",
            "Size of this gateway's cache",
            lambda: self._cache.size_bytes if self._cache else 0,
        )

    @property
    def open_requests(self) -> int:
        return len(self._open_replies)

    @property
    def last_traffic_at(self) -> float:
        """When a client's request for a known model last came or ended; now, if one is open."""
        return time.monotonic() if self._open_replies else self._last_request_at

    def reconfigure(self) -> None:
        if (wanted := self._settings.file.cache) != (self._cache and self._cache.settings):
            self._cache = Cache(wanted) if wanted else None

    async def clear_cache(self, model: str | None, tenant: str | None) -> int:
        cleared = self._cache.clear(model, tenant) if self._cache else 0
        return cleared + (await self._sharing.cache.clear(model, tenant) if self._sharing else 0)

    async def model(self, name: str) -> Model:
        # A model that has been unloaded is still known, and its fallbacks can stand in for it.
        known = self._catalog.models.get(name) if self._fallbacks.has_fallback(name) else None
        return known or await self._catalog.get(name)

    async def submit(self, arrival: Arrival, model: str, build: Builder, priority: object) -> Reply:
        """Raises if the request is refused before it is queued; later errors come from the reply."""
        caller = None
        try:
            caller = self._settings.auth.caller(arrival, priority)
            return await self._submit(caller, model, build)
        except Exception as error:
            raise self.turned_away(error, arrival.tenant, model, caller.sla.name if caller else "") from None

    def turned_away(
        self, failure: Exception, tenant: Tenant | None, model: str, sla: str = ""
    ) -> RequestError:
        """Counts a request that was refused before it had a reply."""
        error = as_request_error(failure)
        known_model = model if model in self._catalog.models else ""
        labels = (known_model, sla, tenant.name if tenant else "")
        self._telemetry.metrics.refused(labels, error.reason)
        self._telemetry.metrics.series("requests", *labels, "refused").inc()
        if known_model and error.http_status == 400:
            now = time.monotonic()
            self._telemetry.recent.note(model, RequestRecord(now, now, sla, error.reason, None))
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
        await self._fallbacks.close()

    async def _submit(self, caller: Caller, name: str, build: Builder) -> Reply:
        if self.draining:
            raise Unavailable("the gateway is shutting down", retry_after_s=1)
        if name in self._catalog.models:
            self._last_request_at = time.monotonic()
        # Before any tokenizing, so that a tenant over its quota costs the others nothing.
        refuse_if_short(caller.tenant, caller.tenant.quota.shortfall(1, time.monotonic()), 1)
        left_s = caller.deadline_at - time.monotonic()
        try:
            async with asyncio.timeout(left_s) if left_s < math.inf else contextlib.nullcontext():
                model = await self.model(name)
                request = await build(model, model)
        except TimeoutError:
            raise too_late(caller) from None
        if request.too_long and not self._fallbacks.has_fallback(name):
            raise request.too_long
        key = self._cache_key(caller, model, request)
        epoch = found = lease = None
        if self._sharing:
            epoch, found = await self._sharing.cache.find(key) if key else (None, None)
            # Nothing may be awaited after this, or a cancelled request would keep its lease.
            lease = await self._sharing.quotas.take(caller.tenant, request.expected_tokens)
        account = Account(caller, model.info, request, self._telemetry, lease, cacheable=key is not None)

        def close(reply: Reply, error: RequestError | None) -> None:
            self._open_replies.discard(reply)
            self._last_request_at = time.monotonic()
            account.close(reply, error)

        if self._cache and key and not found:
            if epoch is not None:
                # What it kept while Redis was away would not hear of another gateway's clear.
                self._cache.forget_answers()
            found = self._cache.find(key, time.monotonic()) or self._cache.find_in_flight(
                key, caller.sla.name
            )
        if found:
            reply = Reply(found, "hit" if found.ended else "shared", account.saw, close)
        else:
            history_bytes = self._cache.max_bytes if self._cache and key else 0
            execution = Execution(request.source(name), caller.sla.name, history_bytes)
            run = self._fallbacks.run(execution, caller, model, request, build, account.trace_metadata)
            self._start(execution, run, key, epoch)
            reply = Reply(execution, "miss", account.saw, close)
        if reply.execution.ended:
            reply.end(None)
        if not reply.ended:
            self._open_replies.add(reply)
        account.watch_deadline(reply)
        return reply

    def _cache_key(self, caller: Caller, model: Model, request: InferenceRequest) -> CacheKey | None:
        name = model.info.name
        if not self._cache or caller.skips_cache or not self._settings.file.model(name).cache:
            return None
        if not all(sub.deterministic for sub in request.sub_requests):
            return None
        # A config on probation must be judged by its own answers, and they must not outlast it.
        if any(name in replica.on_probation for replica in self._fleet.replicas):
            return None
        return CacheKey(caller.tenant.name, name, model.load, model.info.fingerprint, request.digest())

    def _start(
        self, execution: Execution, run: Coroutine[Any, Any, None], key: CacheKey | None, epoch: bytes | None
    ) -> None:
        if not (key and (cache := self._cache)):
            execution.start(run)
            return
        cache.begin(key, execution)

        def keep(succeeded: bool) -> None:
            # A fallback's answer is not kept: the next caller should get the model that they ask for.
            is_wanted = succeeded and execution.source.model == key.model
            cache.end(key, execution, is_wanted and epoch is None, time.monotonic())
            if is_wanted and self._sharing and epoch is not None:
                self._sharing.cache.store(key, execution, epoch, cache.settings)

        execution.start(run, keep)
