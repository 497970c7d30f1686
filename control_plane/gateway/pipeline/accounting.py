"""The account of one request: its quota, deadline, metrics and span, closed exactly once."""

import asyncio
import math
import time
from dataclasses import dataclass

from control_plane.gateway.auth import Caller, Tenant
from control_plane.gateway.errors import Cancelled, DeadlinePassed, OverQuota, RequestError, TooLarge
from control_plane.gateway.redis.quotas import Lease
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import InferenceRequest, ResponseChunk
from control_plane.gateway.telemetry.metrics import Metrics
from control_plane.gateway.telemetry.recent import RecentRequests
from control_plane.gateway.telemetry.recorder import Recorder, Row
from control_plane.gateway.telemetry.tracing import Tracer
from control_plane.gateway.upstreams.upstream import ModelInfo
from control_plane.scheduling.admission.quota import Exceeded
from control_plane.scheduling.control.observations import RequestRecord
from control_plane.scheduling.sla import is_met, share_of_target, time_per_token_s, unstreamed_slo_ratio
from control_plane.spec.sla import Targets

# A gRPC client cancels at its deadline, which the gateway then sees a moment before its own timer.
_DEADLINE_SLACK_S = 0.01


@dataclass(frozen=True)
class Telemetry:
    """Where every request is written down."""

    metrics: Metrics
    recent: RecentRequests
    tracer: Tracer
    recorder: Recorder | None


class Account:
    def __init__(
        self,
        caller: Caller,
        info: ModelInfo,
        request: InferenceRequest,
        telemetry: Telemetry,
        shared: Lease | Exceeded | None,
        *,
        cacheable: bool,
    ) -> None:
        """Takes the tenant's quota, or refuses. `shared` is what the gateways' common quota said."""
        self._caller, self._info, self._cacheable = caller, info, cacheable
        self._metrics, self._tracer, self._recorder = telemetry.metrics, telemetry.tracer, telemetry.recorder
        self._recent, self._rows = telemetry.recent, sum(sub.rows for sub in request.sub_requests)
        self._streams = request.sub_requests[0].streams
        self._taken_tokens = request.expected_tokens
        self._prompt_tokens = sum(sub.prompt_tokens for sub in request.sub_requests)
        self._output_tokens = 0
        quota, now = caller.tenant.quota, time.monotonic()
        self._lease = shared if isinstance(shared, Lease) else None
        # Its own quota goes first, since only that tells a request that could never fit.
        if isinstance(shared, Exceeded):
            exceeded: Exceeded | None = quota.shortfall(self._taken_tokens, now) or shared
        else:
            exceeded = quota.take(self._taken_tokens, now)
        if exceeded:
            self._record("refused")
            if self._lease:
                self._lease.end(None)
        refuse_if_short(caller.tenant, exceeded, self._taken_tokens)
        self._first_at = self._last_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._span, self.trace_metadata = telemetry.tracer.begin(caller, info.name)

    def watch_deadline(self, reply: Reply) -> None:
        if self._caller.deadline_at < math.inf and not reply.ended:
            left_s = self._caller.deadline_at - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(left_s, reply.end, too_late(self._caller))

    def saw(self, chunk: ResponseChunk) -> None:
        self._last_at = time.monotonic()
        self._first_at = self._first_at or self._last_at
        self._output_tokens += chunk.tokens

    def close(self, reply: Reply, error: RequestError | None) -> None:
        now, caller, execution = time.monotonic(), self._caller, reply.execution
        if self._timer:
            self._timer.cancel()
        if isinstance(error, Cancelled) and now > caller.deadline_at - _DEADLINE_SLACK_S:
            error = too_late(self._caller)
        labels = (self._info.name, caller.sla.name, caller.tenant.name)
        series = self._metrics.series
        refused = error is not None and error.refused and not self._first_at
        computed = reply.cache == "miss" and execution.sent_at is not None and not refused
        prompt_tokens, output_tokens = (0, 0) if refused else execution.claim_usage()
        if error and refused:
            caller.tenant.quota.refund(self._taken_tokens, now)
            self._metrics.refused(labels, error.reason)
        else:
            caller.tenant.quota.settle(self._taken_tokens, prompt_tokens + output_tokens, now)
        if self._lease:
            self._lease.end(None if refused else prompt_tokens + output_tokens)

        outcome = "refused" if refused else error.reason if error else "ok"
        series("requests", *labels, outcome).inc()
        self._record(outcome)
        if computed and execution.sent_at:
            series("queue", *labels).observe(execution.sent_at - caller.arrived_at)
        for kind, tokens in (("prompt", prompt_tokens), ("output", output_tokens)):
            if tokens:
                series("tokens", *labels, kind).inc(tokens)
        if self._cacheable:
            series("cache_requests", *labels, reply.cache).inc()
        if not error and execution.source.model != self._info.name:
            series("fallbacks", *labels, execution.source.model).inc()
        targets = caller.sla.targets(self._info.name, streaming=self._info.streams)
        times = (
            (0.0, 0.0, 0.0, 0.0)
            if error
            else self._observe_times(labels, targets, now, len(execution.source.prompt_tokens))
        )
        met = error is None and is_met(max(times[2:]))
        # A client's own mistake or change of mind says nothing of the service.
        if is_judged := error is None or error.http_status >= 500 or (error.http_status == 429 and refused):
            self._metrics.judge(labels, met)
        record = RequestRecord(
            caller.arrived_at,
            now,
            caller.sla.name,
            error.reason if error else "ok",
            met if is_judged else None,
            None if targets.attainment is None else 1 - targets.attainment,
            max(0.0, (execution.sent_at or 0) - caller.arrived_at),
            *times,
            self._prompt_tokens if self._info.reads_text else 0,
            self._output_tokens if self._info.generates else 0,
            self._rows,
            reply.cache if self._cacheable else "",
            execution.replica if reply.cache == "miss" and execution.source.model == self._info.name else "",
        )
        self._recent.note(self._info.name, record)
        if self._span:
            sent_at = max(execution.sent_at or now, caller.arrived_at)
            stages = {"queue": (caller.arrived_at, sent_at)} | ({"model": (sent_at, now)} if computed else {})
            facts: dict[str, str | int | bool] = {"outcome": outcome, "met": met, "cache": reply.cache}
            facts |= {
                "served_by": execution.source.model,
                "prompt_tokens": prompt_tokens,
                "output_tokens": output_tokens,
            }
            self._tracer.end(self._span, stages, facts, error.reason if error else None)

    def _record(self, outcome: str) -> None:
        if not self._recorder:
            return
        caller, info = self._caller, self._info
        # A request that got no answer is demand all the same, of the size that it asked for.
        answered = outcome == "ok" or self._output_tokens
        output_tokens = self._output_tokens if answered else self._taken_tokens - self._prompt_tokens
        # Other models are charged by rows and responses, which a trace would pass off as lengths.
        tokens = (
            self._prompt_tokens if info.reads_text else 0,
            output_tokens if info.generates else 0,
        )
        self._recorder.record(Row(caller.arrived_at, info.name, caller.sla.name, *tokens, outcome))

    def _observe_times(
        self, labels: tuple[str, str, str], targets: Targets, now: float, choices: int
    ) -> tuple[float, float, float, float]:
        """The time to its first output and its TPOT, and then each over its target."""
        series, arrived_at = self._metrics.series, self._caller.arrived_at
        series("latency", *labels).observe(whole_s := now - arrived_at)
        if not self._info.streams:
            return whole_s, 0, share_of_target(whole_s, targets.first_output_s), 0
        tokens, tpot_target_s = self._output_tokens / choices, targets.tpot_s or math.inf
        if not self._streams:
            return 0, 0, 0, unstreamed_slo_ratio(whole_s, tokens, targets.first_output_s, tpot_target_s)
        ttft_s = (self._first_at or now) - arrived_at
        tpot_s = time_per_token_s(self._last_at - self._first_at, tokens)
        series("ttft", *labels).observe(ttft_s)
        if self._output_tokens > choices:
            series("tpot", *labels).observe(tpot_s)
        return (
            ttft_s,
            tpot_s,
            share_of_target(ttft_s, targets.first_output_s),
            share_of_target(tpot_s, tpot_target_s),
        )


def refuse_if_short(tenant: Tenant, exceeded: Exceeded | None, tokens: int) -> None:
    if exceeded is None:
        return
    limit = f"{exceeded.setting} of {exceeded.limit}"
    if exceeded.retry_after_s == math.inf:
        raise TooLarge(
            f"the request may take {tokens} tokens, more than the whole {limit} "
            f"of the tenant '{tenant.name}': shorten it, or lower max_tokens"
        )
    raise OverQuota(f"the tenant '{tenant.name}' is at its {limit}", retry_after_s=exceeded.retry_after_s)


def too_late(caller: Caller) -> DeadlinePassed:
    allowed_ms = (caller.deadline_at - caller.arrived_at) * 1e3
    return DeadlinePassed(f"the request's deadline of {allowed_ms:.0f} ms passed")
