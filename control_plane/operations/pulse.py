"""Every two seconds: turns the feedback loop, sizes the fleet, and takes a sample for the dashboard."""

import asyncio
import math
import time
from collections import Counter, deque
from typing import Any

from control_plane.gateway.models.model import Model
from control_plane.gateway.pipeline.pipeline import Pipeline
from control_plane.operations.engines import Engines
from control_plane.operations.steering import Steering
from control_plane.scheduling.admission.request import OUTPUT_TOKEN_WORK
from control_plane.scheduling.control.observations import RequestRecord, mean
from control_plane.scheduling.control.traffic import TunedCapacity, replicas_for
from control_plane.scheduling.sla import percentile
from control_plane.triton.provenance import tuned_goodput_rps, tuned_lengths

EVERY_S = 2.0
WINDOW_S = 30.0
SAMPLES_KEPT = 300
# Looking at more would hold requests up. Above about 70 a second, the window is shorter instead.
_MAX_LOOKED_AT = 2000
Json = dict[str, Any]


class Pulse:
    def __init__(self, pipeline: Pipeline, engines: Engines, steering: Steering) -> None:
        self.samples: deque[Json] = deque(maxlen=SAMPLES_KEPT)
        self.replicas_needed = 1
        self._pipeline, self._engines, self._steering = pipeline, engines, steering
        self._batches: Counter[tuple[str, str, int]] = Counter()
        self._started_at = time.monotonic()
        text = "Replicas that the traffic needs, at 80% of their capacity"
        pipeline.metrics.gauge("replicas_needed", text, lambda: self.replicas_needed)

    async def keep_beating(self) -> None:
        while True:
            await asyncio.sleep(EVERY_S)
            earlier, (self._batches, _) = (
                self._batches,
                await asyncio.gather(self._pipeline.metrics.batches(), self._engines.read()),
            )
            self._steering.turn(now := time.monotonic())
            served = [model for model in self._pipeline.catalog.models.values() if model.loaded]
            models = {each.info.name: self._sample(each, now, self._batches - earlier) for each in served}
            demand = sum(each["demand"] for each in models.values())
            if sharing := self._pipeline.sharing:
                demand = await sharing.total("demand", demand)
            self.replicas_needed = max(1, math.ceil(demand))
            fleet = {"up": len(self._pipeline.fleet.up), "needed": self.replicas_needed}
            self.samples.append({"at": time.time(), "models": models, "replicas": fleet})

    def _sample(self, model: Model, now: float, batches: Counter[tuple[str, str, int]]) -> Json:
        info, name = model.info, model.info.name
        recent = self._pipeline.observer.ended_since(name, now - WINDOW_S, _MAX_LOOKED_AT)
        since = (
            recent[-1].ended_at if len(recent) == _MAX_LOOKED_AT else max(now - WINDOW_S, self._started_at)
        )
        window_s, goodput_rps = max(now - since, 1e-3), tuned_goodput_rps(info.config)
        tuned = TunedCapacity(goodput_rps, tuned_lengths(info.config)) if goodput_rps else None
        replicas = sum(each.serves(name) for each in self._pipeline.fleet.replicas)
        if info.is_own_decoder:
            rows, runs = (self._engines.gained(name, each) for each in ("step_requests_total", "steps_total"))
        else:
            sizes = [(size, count) for (its_name, _, size), count in batches.items() if its_name == name]
            rows, runs = sum(size * count for size, count in sizes), sum(count for _, count in sizes)
        queued: Counter[int] = Counter()
        for turnstile in model.turnstiles.values():
            queued.update(turnstile.gate.queued_by_priority())
        classes = {}
        for sla in self._pipeline.config.classes.values():
            if own := [each for each in recent if each.sla == sla.name]:
                classes[sla.name] = _summary(own, window_s) | {"queued": queued[sla.priority]}
        return {
            "classes": classes,
            "queued": model.queued,
            "in_flight": model.rows_in_flight,
            "batch_size": rows / runs if runs else None,
            "kv_used": self._engines.kv_used(name),
            "demand": replicas_for(recent, window_s, tuned, info.capacity().limit_rows, replicas),
        }


def _summary(served: list[RequestRecord], window_s: float) -> Json:
    judged = [each.met for each in served if each.met is not None]
    cacheable = [each.cache != "miss" for each in served if each.cache]
    first_s = [each.first_output_s for each in served if each.first_output_s]
    tpots_s = [each.tpot_s for each in served if each.tpot_s]
    work = [e.prompt_tokens + OUTPUT_TOKEN_WORK * e.output_tokens or e.rows for e in served if e.was_computed]
    return {
        "rate_rps": len(served) / window_s,
        "attainment": mean(judged) if judged else None,
        "first_p50_ms": 1e3 * percentile(first_s, 0.5) if first_s else None,
        "first_p95_ms": 1e3 * percentile(first_s, 0.95) if first_s else None,
        "tpot_p95_ms": 1e3 * percentile(tpots_s, 0.95) if tpots_s else None,
        "cache_hits": mean(cacheable) if cacheable else None,
        "work": sum(work),
    }
