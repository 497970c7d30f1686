"""Reads adjustable models from the replicas' metrics, and tells them what to change."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict, deque

from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.model import Model
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import Replica
from control_plane.model_contract.hints import LEASE_S, Adjustment
from control_plane.model_contract.metrics import LLM_METRIC_PREFIX
from control_plane.scheduling.admission.slots import ServerLoad
from control_plane.scheduling.control.feedback import EngineReading
from control_plane.triton.metrics import samples

_READINGS_KEPT = 3
_TELL_S, _TIMEOUT_S = 0.2, 2.0


class Engines:
    def __init__(self, fleet: Fleet, catalog: Catalog) -> None:
        self._fleet, self._catalog = fleet, catalog
        # By model and then by replica, the last few readings of its metrics.
        self._readings: defaultdict[str, dict[str, deque[Counter[str]]]] = defaultdict(dict)
        self._told: dict[tuple[Replica, str], tuple[Adjustment, float]] = {}

    async def read(self) -> None:
        """Every replica's page is read, so that one that is broken shows without a scrape."""
        replicas = self._fleet.up
        pages = await asyncio.gather(*map(Replica.metrics_page, replicas))
        earlier, self._readings = self._readings, defaultdict(dict)
        for replica, page in zip(replicas, pages, strict=True):
            found: defaultdict[str, Counter[str]] = defaultdict(Counter)
            for sample in samples(page, LLM_METRIC_PREFIX):
                found[sample.labels["model"]].update(
                    {sample.name.removeprefix(LLM_METRIC_PREFIX): sample.value}
                )
            for model, values in found.items():
                kept = earlier[model].get(replica.name) or deque(maxlen=_READINGS_KEPT)
                kept.append(values)
                self._readings[model][replica.name] = kept

    def gained(self, model: str, counter: str) -> float:
        """Over the last few readings. A reload starts a counter again."""
        return sum(max(0, kept[-1][counter] - kept[0][counter]) for kept in self._readings[model].values())

    def kv_used(self, model: str) -> float | None:
        """Of the fullest replica."""
        latest = [kept[-1] for kept in self._readings[model].values()]
        shares = [e["kv_used_tokens"] / (e["kv_capacity_tokens"] or 1) for e in latest]
        shares += [load.kv_used for load in self.server_loads(model) if load.kv_used is not None]
        return max(shares, default=None)

    def server_loads(self, model: str) -> list[ServerLoad]:
        loads = (replica.upstream.server_load for replica in self._fleet.up if model in replica.models)
        return [load for load in loads if load]

    def reading(self, model: str) -> EngineReading | None:
        if not (steps := self.gained(model, "steps_total")):
            return None
        return EngineReading(
            self.gained(model, "step_seconds_total") / steps,
            self.gained(model, "full_steps_total") / steps,
            max(values["running_requests"] for kept in self._readings[model].values() for values in kept),
            self.kv_used(model) or 0.0,
            self.gained(model, "evictions_total"),
        )

    async def keep_told(self) -> None:
        while True:
            await asyncio.sleep(_TELL_S)
            now, told, telling = time.monotonic(), {}, []
            for name, model in self._catalog.models.items():
                for replica in self._fleet.up if model.info.adjustable else ():
                    if name not in replica.models:
                        continue
                    wanted = _adjustment(model, replica, now)
                    said, at = self._told.get((replica, name), (Adjustment(), now))
                    if is_due := wanted != said or (wanted != Adjustment() and now - at > LEASE_S / 4):
                        telling.append(_tell(replica, name, wanted))
                    told[replica, name] = wanted, now if is_due else at
            self._told = told
            await asyncio.gather(*telling)


def _adjustment(model: Model, replica: Replica, now: float) -> Adjustment:
    adjusted = {} if model.info.name in replica.on_probation else model.adjusted
    pace = replica.device.pace(model.info.name, now)
    return Adjustment(
        adjusted.get("step_token_budget"),
        adjusted.get("max_running_requests"),
        pace[0] if pace else None,
        5 * max(1, round(20 * pace[1])) if pace else None,
    )


async def _tell(replica: Replica, model: str, adjustment: Adjustment) -> None:
    # It is said again before its lease ends, so one that is lost does little harm.
    with contextlib.suppress(RequestError, TimeoutError):
        async with asyncio.timeout(_TIMEOUT_S):
            await replica.upstream.adjust(model, adjustment)
