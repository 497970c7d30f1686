"""Samples the traffic for the dashboard, and works out how many replicas it needs."""

import math
import time
from collections import Counter, deque
from typing import Any

from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.model import Model
from control_plane.gateway.redis.sharing import Sharing
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.telemetry.metrics import Metrics
from control_plane.gateway.telemetry.recent import RecentRequests
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.operations.feedback.engines import Engines
from control_plane.scheduling.admission.request import OUTPUT_TOKEN_WORK
from control_plane.scheduling.control.observations import RequestRecord, mean
from control_plane.scheduling.control.traffic import TunedCapacity, replicas_for
from control_plane.scheduling.sla import percentile
from control_plane.triton.provenance import tuned_goodput_rps, tuned_lengths

WINDOW_S = 30.0
SAMPLES_KEPT = 300
# Looking at more would hold requests up. Above about 70 a second, the window is shorter instead.
_MAX_LOOKED_AT = 2000
# Any other is the client's mistake.
_OUTCOMES = {
    "ok": "ok",
    **dict.fromkeys(("failed", "unavailable", "deadline", "unsupported"), "failed"),
    **dict.fromkeys(("would_miss", "queue_full", "over_quota"), "refused"),
    **dict.fromkeys(("cancelled", "slow_reader"), "cancelled"),
}
Json = dict[str, Any]


class Sampler:
    def __init__(
        self,
        settings: LiveSettings,
        fleet: Fleet,
        catalog: Catalog,
        recent: RecentRequests,
        metrics: Metrics,
        sharing: Sharing | None,
        engines: Engines,
    ) -> None:
        self.samples: deque[Json] = deque(maxlen=SAMPLES_KEPT)
        self.replicas_needed = 1
        self._settings, self._fleet, self._catalog, self._recent = settings, fleet, catalog, recent
        self._metrics, self._sharing, self._engines = metrics, sharing, engines
        self._batches: Counter[tuple[str, str, int]] = Counter()
        self._started_at = time.monotonic()
        text = "Replicas that the traffic needs, at 80% of their capacity"
        metrics.gauge("replicas_needed", text, lambda: self.replicas_needed)

    async def sample(self) -> None:
        earlier, self._batches = self._batches, await self._metrics.batches()
        now, batches = time.monotonic(), self._batches - earlier
        models = {
            name: self._sample(self._catalog.models[name], now, batches) for name in self._catalog.names()
        }
        demand = sum(sample["demand"] for sample in models.values())
        if self._sharing:
            demand = await self._sharing.total("demand", demand)
        self.replicas_needed = max(1, math.ceil(demand))
        working = [replica for replica in self._fleet.up if not any(map(replica.has_hung, replica.models))]
        fleet = {"up": len(working), "needed": self.replicas_needed}
        # These were turned away before their model was known.
        strays, window_s = self._window("", now, with_turned_away=True)
        unplaced = _summary(strays, window_s) if strays else None
        self.samples.append({"at": time.time(), "models": models, "replicas": fleet, "no_model": unplaced})

    def _window(self, name: str, now: float, *, with_turned_away: bool) -> tuple[list[RequestRecord], float]:
        recent = self._recent.ended_since(
            name, now - WINDOW_S, _MAX_LOOKED_AT, with_turned_away=with_turned_away
        )
        since = (
            recent[-1].ended_at if len(recent) == _MAX_LOOKED_AT else max(now - WINDOW_S, self._started_at)
        )
        return recent, max(now - since, 1e-3)

    def _sample(self, model: Model, now: float, batches: Counter[tuple[str, str, int]]) -> Json:
        info, name = model.info, model.info.name
        recent, window_s = self._window(name, now, with_turned_away=True)
        goodput_rps = tuned_goodput_rps(info.config)
        tuned = TunedCapacity(goodput_rps, tuned_lengths(info.config)) if goodput_rps else None
        replicas = sum(replica.serves(name) for replica in self._fleet.replicas)
        # A server at a URL has no config, so its limit is the one that was found or set.
        limit_rows = max(1, model.limit_rows // (replicas or 1)) if info.passes_through else info.limit_rows
        if info.adjustable:
            rows, runs = (
                self._engines.gained(name, count) for count in ("step_requests_total", "steps_total")
            )
        elif info.passes_through:
            running = [load.running for load in self._engines.server_loads(name) if load.running]
            rows, runs = sum(running), len(running)
        else:
            sizes = [(size, count) for (its_name, _, size), count in batches.items() if its_name == name]
            rows, runs = sum(size * count for size, count in sizes), sum(count for _, count in sizes)
        queued, classes = model.queued_by_priority(), {}
        for sla in self._settings.config.classes.values():
            own = [record for record in recent if record.sla == sla.name]
            if own or (queued[sla.priority] and sla.name in model.class_seen_at):
                targets = model.terms(sla).targets
                classes[sla.name] = _summary(own, window_s) | {
                    "queued": queued[sla.priority],
                    "first_target_ms": _ms(targets.first_output_s),
                    "tpot_target_ms": _ms(targets.tpot_s),
                }
        return {
            "streams": info.streams,
            "classes": classes,
            "queued": model.queued,
            "in_flight": model.rows_in_flight,
            "batch_size": rows / runs if runs else None,
            "kv_used": self._engines.kv_used(name),
            "demand": replicas_for(
                *self._window(name, now, with_turned_away=False), tuned, limit_rows, replicas
            ),
        }


def _ms(target_s: float | None) -> float | None:
    return 1e3 * target_s if target_s and target_s < math.inf else None


def _summary(served: list[RequestRecord], window_s: float) -> Json:
    judged = [record.met for record in served if record.met is not None]
    cacheable = [record.cache != "miss" for record in served if record.cache]
    first_s = [record.first_output_s for record in served if record.first_output_s]
    tpots_s = [record.tpot_s for record in served if record.tpot_s]
    work = [e.prompt_tokens + OUTPUT_TOKEN_WORK * e.output_tokens or e.rows for e in served if e.was_computed]
    whole_s = [record.latency_s for record in served if record.latency_s]
    outcomes = Counter(_OUTCOMES.get(record.outcome, "invalid") for record in served)
    return {
        "requests": len(served),
        **{kind: outcomes[kind] for kind in ("failed", "refused", "invalid", "cancelled")},
        "latency_p50_ms": 1e3 * percentile(whole_s, 0.5) if whole_s else None,
        "latency_p95_ms": 1e3 * percentile(whole_s, 0.95) if whole_s else None,
        "rate_rps": len(served) / window_s,
        "attainment": mean(judged) if judged else None,
        "first_p50_ms": 1e3 * percentile(first_s, 0.5) if first_s else None,
        "first_p95_ms": 1e3 * percentile(first_s, 0.95) if first_s else None,
        "tpot_p95_ms": 1e3 * percentile(tpots_s, 0.95) if tpots_s else None,
        "cache_hits": mean(cacheable) if cacheable else None,
        "work": sum(work),
    }
