"""The account of one request: its quota, deadline, metrics and span, closed exactly once."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from control_plane.gateway.auth import Caller, Tenant
from control_plane.gateway.errors import Cancelled, DeadlinePassed, OverQuota, RequestError, TooLarge
from control_plane.gateway.models.model import Model
from control_plane.gateway.redis.quotas import Lease
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import InferenceRequest, ResponseChunk
from control_plane.gateway.telemetry.metrics import Metrics
from control_plane.gateway.telemetry.recent import RecentRequests
from control_plane.gateway.telemetry.recorder import Row
from control_plane.gateway.telemetry.series import Histogram
from control_plane.gateway.telemetry.tracing import Tracer
from control_plane.scheduling.admission.quota import Exceeded
from control_plane.scheduling.control.observations import RequestRecord
from control_plane.scheduling.sla import (
    is_met,
    share_of_target,
    slo_ratio,
    time_per_token_s,
    unstreamed_slo_ratio,
)

# A gRPC client cancels at its deadline, which the gateway then sees a moment before its own timer.
_DEADLINE_SLACK_S = 0.01


@dataclass(frozen=True)
class Telemetry:
    """Where every request is written down."""

    metrics: Metrics
    recent: RecentRequests
    tracer: Tracer
    record: Callable[[Row], None] | None  # in the trace


class Account:
    _first_at = _last_at = 0.0
    _output_tokens = 0
    _timer: asyncio.TimerHandle | None = None

    def __init__(
        self,
        caller: Caller,
        model: Model,
        request: InferenceRequest,
        telemetry: Telemetry,
        shared: Lease | Exceeded | None,
        cacheable: bool,
    ) -> None:
        """Takes the tenant's quota, or refuses. `shared` is what the gateways' common quota said."""
        self._caller, self._info, self._terms = caller, model.info, model.terms(caller.sla)
        self._telemetry, self._cacheable = telemetry, cacheable
        first = request.sub_requests[0]
        self._rows, self._streams = request.rows, first.streams
        self._choices = first.rows if first.forwarded else len(request.sub_requests)
        self._taken_tokens, self._prompt_tokens = request.expected_tokens, sum(request.prompt_tokens)
        self._expected_output_tokens = self._taken_tokens - self._prompt_tokens
        self._opened_at = now = time.monotonic()
        quota = caller.tenant.quota
        # Its own quota goes first, since only that tells a request that could never fit.
        refusal: Exceeded | None
        if isinstance(shared, Exceeded):
            self._lease, refusal = None, quota.shortfall(self._taken_tokens, now) or shared
        else:
            self._lease, refusal = shared, quota.take(self._taken_tokens, now)
        if refusal:
            self._record("refused")
            if self._lease:
                self._lease.end(None)
            raise over_quota(caller.tenant, refusal, self._taken_tokens)
        self._span, self.trace = telemetry.tracer.begin(caller, model.info.name)

    def watch_deadline(self, reply: Reply) -> None:
        left_s = self._caller.deadline_at - time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(left_s, lambda: reply.end(too_late(self._caller)))

    def saw(self, chunk: ResponseChunk) -> None:
        self._last_at = time.monotonic()
        self._first_at = self._first_at or self._last_at
        self._output_tokens += chunk.tokens

    def settle(self, reply: Reply, error: RequestError | None, now: float) -> None:
        """Its work has ended, though its answer may not be written yet."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._ended_at, quota = now, self._caller.tenant.quota
        self._refused = refused = error is not None and error.refused and not self._first_at
        self._usage = usage = (0, 0) if refused else reply.execution.claim_usage()
        if refused:
            quota.refund(self._taken_tokens, now)
        else:
            quota.settle(self._taken_tokens, sum(usage), now)
        if self._lease:
            self._lease.end(None if refused else sum(usage))

    def close(self, reply: Reply, error: RequestError | None) -> None:
        """What its client gets is known."""
        caller, info, execution, telemetry = self._caller, self._info, reply.execution, self._telemetry
        arrived_at, sent_at, served_by = caller.arrived_at, execution.sent_at, execution.source.model
        now, refused, (prompt_tokens, output_tokens) = self._ended_at, self._refused, self._usage
        # The model's own count has by now replaced any guess.
        self._prompt_tokens = prompt_tokens or sum(execution.source.prompt_tokens)
        if error and isinstance(error, Cancelled) and now > caller.deadline_at - _DEADLINE_SLACK_S:
            error = too_late(caller)
        series = telemetry.metrics.series[info.name, caller.sla.name, caller.tenant.name]
        counters = series.counters
        if error and refused:
            counters["refusals"][error.reason] += 1
        outcome = "refused" if refused else error.reason if error else "ok"
        counters["requests"][outcome] += 1
        if telemetry.record:
            self._record(outcome)
        is_own = reply.cache == "miss"
        if is_own and sent_at and not refused:
            series.histograms["queue"].observe(sent_at - arrived_at)
        if prompt_tokens:
            counters["tokens"]["prompt"] += prompt_tokens
        if output_tokens:
            counters["tokens"]["output"] += output_tokens
        if self._cacheable:
            counters["cache_requests"][reply.cache] += 1
        first_output_s = tpot_s = first_output_ratio = tpot_ratio = 0.0
        if not error:
            if served_by != info.name:
                counters["fallbacks"][served_by] += 1
            first_output_s, tpot_s, first_output_ratio, tpot_ratio = self._observe_times(
                series.histograms, now
            )
        met = error is None and is_met(first_output_ratio) and is_met(tpot_ratio)
        # A client's own mistake or change of mind says nothing of the service, unless it was kept waiting.
        is_judged = error is None or error.http_status >= 500 or (error.http_status == 429 and refused)
        if is_judged := is_judged or (isinstance(error, Cancelled) and self._has_missed(now)):
            series.judge(met)
        record = RequestRecord(
            arrived_at,
            # Records are kept in order, and a slow reader's comes long after its work.
            time.monotonic(),
            caller.sla.name,
            error.reason if error else "ok",
            met if is_judged else None,
            self._terms.allowed_misses,
            sent_at - arrived_at if sent_at and sent_at > arrived_at else 0.0,
            first_output_s,
            tpot_s,
            first_output_ratio,
            tpot_ratio,
            self._prompt_tokens if info.reads_text else 0,
            self._output_tokens if info.generates else 0,
            self._rows,
            reply.cache if self._cacheable else "",
            execution.replica if is_own and served_by == info.name else "",
            self._opened_at - arrived_at,
            execution.stalled_s,
            0.0 if error else now - arrived_at,
        )
        if not caller.is_batch:
            telemetry.recent.note(info.name, record)
        if self._span:
            left_at = max(sent_at or now, arrived_at)
            stages = {"queue": (arrived_at, left_at)}
            stages |= {"model": (left_at, now)} if is_own and sent_at and not refused else {}
            facts: dict[str, str | int | bool] = {"outcome": outcome, "met": met, "cache": reply.cache}
            facts |= {"served_by": served_by, "merged_requests": execution.merged_requests}
            facts |= {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
            telemetry.tracer.end(self._span, stages, facts, error.reason if error else None)

    def _has_missed(self, now: float) -> bool:
        """Even if all that it lacks had come just now."""
        terms, waited_s = self._terms, (self._first_at or now) - self._caller.arrived_at
        choices = self._choices
        if self._info.streams and not self._streams:
            tokens = self._expected_output_tokens / choices
            return not is_met(unstreamed_slo_ratio(waited_s, tokens, terms.first_output_s, terms.tpot_s))
        tpot_s = time_per_token_s(now - (self._first_at or now), self._output_tokens / choices + 1)
        return not is_met(slo_ratio(waited_s, tpot_s, terms.first_output_s, terms.tpot_s))

    def _record(self, outcome: str) -> None:
        if not (record := self._telemetry.record):
            return
        caller, info = self._caller, self._info
        # A request that got no answer is demand all the same, of the size that it asked for.
        answered = outcome == "ok" or self._output_tokens
        output_tokens = self._output_tokens if answered else self._expected_output_tokens
        # Other models are charged by rows and responses, which a trace would pass off as lengths.
        tokens = (self._prompt_tokens if info.reads_text else 0, output_tokens if info.generates else 0)
        record(Row(caller.arrived_at, info.name, caller.sla.name, *tokens, outcome))

    def _observe_times(
        self, histograms: dict[str, Histogram], now: float
    ) -> tuple[float, float, float, float]:
        """The time to its first output and its TPOT, and then each over its target."""
        terms, arrived_at, choices = self._terms, self._caller.arrived_at, self._choices
        histograms["latency"].observe(whole_s := now - arrived_at)
        if not self._info.streams:
            return whole_s, 0, share_of_target(whole_s, terms.first_output_s), 0
        tokens = self._output_tokens / choices
        if not self._streams:
            return 0, 0, 0, unstreamed_slo_ratio(whole_s, tokens, terms.first_output_s, terms.tpot_s)
        ttft_s = (self._first_at or now) - arrived_at
        tpot_s = time_per_token_s(self._last_at - self._first_at, tokens)
        histograms["ttft"].observe(ttft_s)
        if self._output_tokens > choices:
            histograms["tpot"].observe(tpot_s)
        return (
            ttft_s,
            tpot_s,
            share_of_target(ttft_s, terms.first_output_s),
            share_of_target(tpot_s, terms.tpot_s),
        )


def over_quota(tenant: Tenant, exceeded: Exceeded, tokens: int) -> RequestError:
    limit = f"{exceeded.setting} of {exceeded.limit}"
    if exceeded.retry_after_s == math.inf:
        return TooLarge(
            f"the request may take {tokens} tokens, more than the whole {limit} "
            f"of the tenant '{tenant.name}': shorten it, or lower max_tokens"
        )
    return OverQuota(f"the tenant '{tenant.name}' is at its {limit}", retry_after_s=exceeded.retry_after_s)


def too_late(caller: Caller) -> DeadlinePassed:
    allowed_ms = (caller.deadline_at - caller.arrived_at) * 1e3
    return DeadlinePassed(f"the request's deadline of {allowed_ms:.0f} ms passed")
