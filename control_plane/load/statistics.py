"""Judges a run against its targets. Live and simulated runs are judged by the same code."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from control_plane.load.driver import Run
from control_plane.scheduling import sla
from control_plane.spec.mix import Mix, TrafficClass
from control_plane.spec.sla import Targets

CONFIDENCE = 0.95
# Waits that grow by this share of the time that passes mean that work arrives faster than it leaves.
BACKLOG_SLOPE = 0.02
# Growth under this share of the target is noise, however short the run.
BACKLOG_FLOOR = 0.1
# Past this share of a core, or with sends late by this share of the target, a run measures the driver.
_DRIVER_BUSY_SHARE = 0.9
_DRIVER_LATE_SHARE = 0.1
# On cores shared with the server, sends are always a little late.
_DRIVER_LATE_FLOOR_S = 0.005
_MIN_REQUESTS_PER_THIRD = 10


@dataclass(frozen=True)
class Timings:
    """For each request, in order of arrival. A request that failed or did not finish has infinite times."""

    at_s: NDArray[np.float64]
    first_output_s: NDArray[np.float64]
    tpot_s: NDArray[np.float64]
    classes: NDArray[np.int64] | None = None  # for a mix

    @classmethod
    def of(cls, run: Run) -> "Timings":
        rows = np.array([(o.scheduled_at, o.first_output_s, o.tpot_s) for o in run.outcomes]).reshape(-1, 3)
        classes = np.array([outcome.class_index for outcome in run.outcomes], np.int64)
        return cls(rows[:, 0], rows[:, 1], rows[:, 2], classes)

    def first(self, count: int) -> "Timings":
        classes = None if self.classes is None else self.classes[:count]
        return Timings(self.at_s[:count], self.first_output_s[:count], self.tpot_s[:count], classes)

    def by_class(self, mix: Mix) -> list[tuple[TrafficClass, "Timings"]]:
        """Without the classes that had no request."""
        if len(mix.classes) == 1:
            return [(mix.classes[0], self)] if len(self.at_s) else []
        masks = (np.asarray(self.classes == index) for index in range(len(mix.classes)))
        return [
            (sla_class, Timings(self.at_s[mask], self.first_output_s[mask], self.tpot_s[mask]))
            for sla_class, mask in zip(mix.classes, masks, strict=True)
            if mask.any()
        ]

    def meets(self, mix: Mix) -> bool:
        return all(own.passes(sla_class.targets) for sla_class, own in self.by_class(mix))

    def worst_slo_ratio(self, mix: Mix) -> float:
        """The slo_ratio that the SLA's share of requests stays within, in the class that fares worst."""
        parts = ((sla_class.targets, own) for sla_class, own in self.by_class(mix))
        return max(quantile(own.slo_ratio(targets), targets.attainment or 0.5) for targets, own in parts)

    def percentiles_ms(self, *, streaming: bool) -> dict[str, float]:
        """Of the requests that finished."""
        finished = np.isfinite(self.first_output_s)
        return {
            f"{name}_p{percentile}": round(
                1e3 * quantile(self.by_target(name)[finished], percentile / 100), 3
            )
            for name in (("ttft", "tpot") if streaming else ("latency",))
            for percentile in (50, 95, 99)
            if finished.any()
        }

    def by_target(self, name: str) -> NDArray[np.float64]:
        return self.tpot_s if name == "tpot" else self.first_output_s

    def slo_ratio(self, targets: Targets) -> NDArray[np.float64]:
        """Each request's worst time as a share of its target: above 1 is a miss."""
        targets_s = (targets.first_output_s, targets.tpot_s or math.inf)
        return sla.slo_ratio(self.first_output_s, self.tpot_s, *targets_s, np.maximum)

    def whole_s(self, output_tokens: NDArray[np.int64]) -> NDArray[np.float64]:
        gaps = output_tokens - 1
        return np.asarray(self.first_output_s + np.where(gaps > 0, self.tpot_s, 0) * gaps)

    def misses(self, targets: Targets) -> int:
        return int((~sla.is_met(self.slo_ratio(targets))).sum())

    def misses_too_many(self, targets: Targets) -> bool:
        return self.misses(targets) > targets.allowed_misses(len(self.at_s))

    def backlog_grows(self, targets: Targets, deviations: float = 0.0) -> bool:
        """Beyond so many standard deviations of what the chance of the arrivals alone piles up."""
        third = len(self.at_s) // 3
        # Among a few requests, their lengths say more of their waits than any backlog does.
        if third < _MIN_REQUESTS_PER_THIRD:
            return False
        early_s = quantile(self.first_output_s[:third], 0.5)
        late_s = quantile(self.first_output_s[-third:], 0.5)
        elapsed_s = self.at_s[-third:].mean() - self.at_s[:third].mean()
        # A best-effort target is loose, and says nothing of what growth is harmless.
        target_s = (targets.ttft_s or targets.latency_s) if targets.attainment else None
        floor_s = BACKLOG_FLOOR * target_s if target_s else early_s
        if math.isinf(late_s):
            return True
        # A policy that starves some requests keeps the median low, while more and more of them wait.
        usual_s = 2 * max(early_s, late_s)
        starved_growth_s = self._overdue_s(usual_s, -third, -1) - self._overdue_s(usual_s, 0, third)
        chance_s = deviations * np.diff(self.at_s).std() * math.sqrt(2 * third)
        return bool(
            max(late_s - early_s, starved_growth_s) > max(BACKLOG_SLOPE * elapsed_s, floor_s, chance_s)
        )

    def _overdue_s(self, usual_s: float, first: int, last: int) -> float:
        """The mean count of requests past the usual wait between two arrivals, in seconds of arrivals."""
        since, until = self.at_s[first], self.at_s[last]
        due_at = self.at_s + usual_s
        ends_at = np.maximum(due_at, self.at_s + np.nan_to_num(self.first_output_s, posinf=0))
        waited_s = (ends_at.clip(since, until) - due_at.clip(since, until)).sum()
        return float(waited_s / ((until - since) or 1) * (self.at_s[-1] - self.at_s[0]) / len(self.at_s))

    def passes(self, targets: Targets) -> bool:
        if targets.attainment is None and not np.isfinite(self.first_output_s).all():
            return False
        return not (self.misses_too_many(targets) or self.backlog_grows(targets))


def quantile(values: NDArray[np.float64], share: float) -> float:
    """`sla.percentile`, without sorting the whole array."""
    rank = sla.percentile_index(len(values), share)
    return float(np.partition(values, rank)[rank])


def attainment_interval(met: int, requests: int) -> tuple[float, float]:
    """Clopper and Pearson's exact interval. Misses come in bursts, so the true one is somewhat wider."""
    tail = (1 - CONFIDENCE) / 2
    low = betaincinv(met, requests - met + 1, tail) if met else 0.0
    high = betaincinv(met + 1, requests - met, 1 - tail) if met < requests else 1.0
    return float(low), float(high)


def driver_trouble(run: Run, target_s: float) -> str | None:
    """Says so if the run measured the load driver more than the server."""
    if run.driver_cpu_s > _DRIVER_BUSY_SHARE * run.seconds:
        return f"the load driver was the bottleneck: it used {run.driver_cpu_s / run.seconds:.0%} of a core"
    lags_s = np.array([o.sent_at - o.scheduled_at for o in run.outcomes if o.sent_at is not None])
    late_s = max(_DRIVER_LATE_SHARE * min(target_s, 10), _DRIVER_LATE_FLOOR_S)
    if len(lags_s) and (lag_s := quantile(lags_s, 0.99)) > late_s:
        return f"the load driver was the bottleneck: it sent 1% of requests {lag_s * 1e3:.0f}ms late or more"
    return None
