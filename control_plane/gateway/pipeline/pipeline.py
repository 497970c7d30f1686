"""The one path of every inference request, whichever protocol it came by."""

import asyncio
import math
import time
from functools import partial
from typing import NamedTuple

from control_plane.gateway.auth import Arrival, Caller, Tenant
from control_plane.gateway.errors import RequestError, Unavailable, as_request_error
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.model import Model
from control_plane.gateway.pipeline.accounting import Account, Telemetry, over_quota, too_late
from control_plane.gateway.pipeline.dispatch import dispatch
from control_plane.gateway.pipeline.fallback import Builder, FallbackChain
from control_plane.gateway.pipeline.queueing import Queueing
from control_plane.gateway.redis.sharing import Sharing
from control_plane.gateway.requests.cache import Cache, CacheKey
from control_plane.gateway.requests.execution import CacheResult, Execution, Reply
from control_plane.gateway.requests.request import InferenceRequest
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.telemetry.stalls import Stalls
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.upstream import Metadata
from control_plane.scheduling.control.observations import RequestRecord

# Hashing more than this goes to a thread, where it does not hold the GIL.
_INLINE_HASH_BYTES = 1_000_000


class Activity(NamedTuple):
    open_requests: int = 0
    last_at: float = -math.inf  # when a client's request for a known model last came or ended
    cache_bytes: int = 0


class Pipeline:
    def __init__(
        self,
        settings: LiveSettings,
        fleet: Fleet,
        catalog: Catalog,
        telemetry: Telemetry,
        stalls: Stalls,
        sharing: Sharing | None,
    ) -> None:
        self.draining = False
        self.elsewhere = Activity()  # in a primary, that of its workers
        self._settings, self._fleet, self._catalog = settings, fleet, catalog
        self._telemetry, self._sharing = telemetry, sharing
        self._queueing = Queueing(fleet, stalls)
        self._fallbacks = FallbackChain(settings, catalog, self._queueing)
        self._cache: Cache | None = None
        self._last_request_at = -math.inf
        self._open_replies: set[Reply] = set()
        self.reconfigure()
        gauge = telemetry.metrics.gauge
        gauge("open_requests", "Requests queued or under way", lambda: self.open_requests)
        gauge(
            "cache_bytes",
            "Size of this gateway's cache",
            lambda: self.activity.cache_bytes + self.elsewhere.cache_bytes,
        )

    @property
    def activity(self) -> Activity:
        """Of this process."""
        return Activity(
            len(self._open_replies), self._last_request_at, self._cache.size_bytes if self._cache else 0
        )

    @property
    def open_requests(self) -> int:
        return len(self._open_replies) + self.elsewhere.open_requests

    @property
    def last_traffic_at(self) -> float:
        return time.monotonic() if self.open_requests else max(self._last_request_at, self.elsewhere.last_at)

    def reconfigure(self) -> None:
        if (wanted := self._settings.file.cache) != (self._cache and self._cache.settings):
            self._cache = Cache(wanted) if wanted else None

    async def clear_cache(self, model: str | None, tenant: str | None) -> int:
        cleared = self._cache.clear(model, tenant) if self._cache else 0
        return cleared + (await self._sharing.cache.clear(model, tenant) if self._sharing else 0)

    async def model(self, name: str) -> Model:
        # A model that has been unloaded is still known, and its fallbacks can stand in for it.
        known = self._catalog.models.get(name)
        return known if known and known.has_fallback else await self._catalog.get(name)

    async def submit(self, arrival: Arrival, model: str, build: Builder, priority: object) -> Reply:
        """Raises if the request is refused before it is queued; later errors come from the reply."""
        caller = None
        try:
            caller = self._settings.auth.caller(arrival, priority)
            return await self._submit(caller, model, build)
        except Exception as error:
            if arrival.batch_class:
                raise as_request_error(error) from None
            raise self.turned_away(error, arrival.tenant, model, caller.sla.name if caller else "") from None

    def turned_away(
        self, failure: Exception, tenant: Tenant | None, model: str, sla: str = ""
    ) -> RequestError:
        """Counts a request that ended before it had a reply."""
        error = as_request_error(failure)
        known_model = model if model in self._catalog.models else ""
        series = self._telemetry.metrics.series[known_model, sla, tenant.name if tenant else ""]
        if error.refused:
            series.counters["refusals"][error.reason] += 1
        series.counters["requests"]["refused" if error.refused else error.reason] += 1
        # One that was refused before its headers were read is shown under the default class.
        named = self._settings.config.classes.get(sla.lower(), self._settings.config.default_class)
        now = time.monotonic()
        record = RequestRecord(now, now, named.name, error.reason, None)
        if known_model and error.http_status >= 500:
            series.judge(False)
            allowed_misses = self._catalog.models[model].terms(named).allowed_misses
            record = record._replace(met=False, allowed_misses=allowed_misses)
        self._telemetry.recent.note(known_model, record, was_turned_away=True)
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
        now, model = time.monotonic(), self._catalog.models.get(name)
        if model:
            self._last_request_at = now
        # Before any tokenizing, so that a tenant over its quota costs the others nothing.
        if caller.tenant.quota.is_limited and (exceeded := caller.tenant.quota.shortfall(1, now)):
            raise over_quota(caller.tenant, exceeded, 1)
        if model and model.loaded and caller.deadline_at == math.inf:
            request = await build(model, model)
        else:
            model, request = await self._build_in_time(caller, name, build)
        if request.too_long and not model.has_fallback:
            raise request.too_long
        if self._cache or self._sharing:
            reply, account = await self._find_or_start(caller, model, request, build)
        else:
            account = Account(caller, model, request, self._telemetry, None, False)
            execution = Execution(request.source(name), caller.sla.name)
            reply = self._reply(execution, "miss", account)
            self._start(execution, caller, model, request, build, account.trace)
        if caller.deadline_at < math.inf and not reply.ended:
            account.watch_deadline(reply)
        return reply

    async def _find_or_start(
        self, caller: Caller, model: Model, request: InferenceRequest, build: Builder
    ) -> tuple[Reply, Account]:
        key = await self._cache_key(caller, model, request) if self._cache else None
        epoch = found = lease = None
        if self._sharing:
            epoch, found = await self._sharing.cache.find(key) if key else (None, None)
            # Nothing may be awaited after this, or a cancelled request would keep its lease.
            lease = await self._sharing.quotas.take(caller.tenant, request.expected_tokens)
        account, cache = Account(caller, model, request, self._telemetry, lease, key is not None), self._cache
        if cache and key and not found:
            if epoch is not None:
                # What it kept while Redis was away would not hear of another gateway's clear.
                cache.forget_answers()
            found = cache.find(key, time.monotonic()) or cache.find_in_flight(key, caller.sla.name)
        if found:
            reply = self._reply(found, "hit" if found.ended else "shared", account)
            if found.ended:
                reply.end(None)
            return reply, account
        history_bytes = cache.max_bytes if cache and key else 0
        execution = Execution(request.source(model.info.name), caller.sla.name, history_bytes)
        reply = self._reply(execution, "miss", account)
        if cache and key:
            cache.begin(key, execution)
            execution.on_end = partial(self._keep, cache, key, execution, epoch)
        self._start(execution, caller, model, request, build, account.trace)
        return reply, account

    def _reply(self, execution: Execution, cache: CacheResult, account: Account) -> Reply:
        reply = Reply(execution, cache, account.saw, partial(self._settle, account), account.close)
        self._open_replies.add(reply)
        return reply

    def _start(
        self,
        execution: Execution,
        caller: Caller,
        model: Model,
        request: InferenceRequest,
        build: Builder,
        trace: Metadata,
    ) -> None:
        if model.has_fallback or model.info.state_holder:
            execution.run(self._fallbacks.run(execution, caller, model, request, build, trace))
        else:
            cancel = dispatch(self._queueing, execution, caller, model, request, trace, execution.finish)
            execution.cancel = None if execution.ended else cancel

    async def _build_in_time(
        self, caller: Caller, name: str, build: Builder
    ) -> tuple[Model, InferenceRequest]:
        left_s = caller.deadline_at - time.monotonic()
        try:
            async with asyncio.timeout(left_s if left_s < math.inf else None):
                model = await self.model(name)
                return model, await build(model, model)
        except TimeoutError:
            raise too_late(caller) from None

    def _settle(self, account: Account, reply: Reply, error: RequestError | None) -> None:
        self._open_replies.discard(reply)
        self._last_request_at = now = time.monotonic()
        account.settle(reply, error, now)

    async def _cache_key(self, caller: Caller, model: Model, request: InferenceRequest) -> CacheKey | None:
        name, load, subs = model.info.name, model.load, request.sub_requests
        if caller.skips_cache or not self._settings.file.model(name).cache:
            return None
        if not all(sub.deterministic for sub in subs):
            return None
        # A config on probation must be judged by its own answers, and they must not outlast it.
        if any(name in replica.on_probation for replica in self._fleet.replicas):
            return None
        is_large = sum(sub.size_bytes for sub in subs) > _INLINE_HASH_BYTES
        digest = await asyncio.to_thread(request.digest) if is_large else request.digest()
        return CacheKey(caller.tenant.name, name, load, model.info.fingerprint, digest)

    def _keep(
        self, cache: Cache, key: CacheKey, execution: Execution, epoch: bytes | None, succeeded: bool
    ) -> None:
        # A fallback's answer is not kept: the next caller should get the model that they ask for.
        is_wanted = succeeded and execution.source.model == key.model
        cache.end(key, execution, is_wanted and epoch is None, time.monotonic())
        if is_wanted and self._sharing and epoch is not None:
            self._sharing.cache.store(key, execution, epoch, cache.settings)
