"""What a result says beside its goodput: what other settings carry, and what limits the model."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Generic

import numpy as np

from control_plane.load.statistics import Timings, quantile
from control_plane.spec.mix import Mix
from control_plane.tuning.result import Bottleneck, Candidate, Comparison
from control_plane.tuning.search.planner import LIGHT_LOAD_SHARE
from control_plane.tuning.search.simulator import Simulator
from control_plane.tuning.settings import Settings

# The requests that all of this simulates, in long runs, so that time can be kept for it.
COST_IN_LONG_RUNS = 7
NEAREST_TARGET_MARGIN = 1.3
_CURVE_POINTS = 10
# Settings that meet the SLA only when all but idle do not meet it, and a ratio to them would mean nothing.
_USABLE_LOAD = 0.05
# The gateway or the driver is named as the limit if the model alone would carry this much more.
_LIMITED_GAIN = 1.1


class Alternatives(Generic[Settings]):
    """All are scaled alike, so that the chosen settings have the promised rate."""

    def __init__(
        self,
        simulator: Simulator[Settings],
        chosen: Settings,
        rate_rps: float,
        shares: Sequence[tuple[Settings, float]] = (),
    ) -> None:
        """`shares` are of the chosen goodput, for those that were compared with it live."""
        self._simulator, self._chosen, self._rate_rps = simulator, chosen, rate_rps
        self._shares = dict(shares)
        self._count = math.ceil(simulator.long_run_requests / 8)
        self._forecast = cache(partial(simulator.forecast, count=self._count))

    def goodput_rps(self, settings: Settings) -> float:
        if settings == self._chosen:
            return self._rate_rps
        theirs, ours = self._forecast(settings), self._forecast(self._chosen)
        if settings in self._shares:
            rate_rps = self._shares[settings] * self._rate_rps
        elif ours.goodput_rps and self._rate_rps:
            rate_rps = theirs.goodput_rps / ours.goodput_rps * self._rate_rps
        else:
            rate_rps = theirs.margin * theirs.goodput_rps
        is_usable = rate_rps >= _USABLE_LOAD * theirs.capacity_rps or rate_rps >= self._rate_rps / 2 > 0
        return rate_rps if is_usable else 0.0

    def comparisons(self, previous: Settings) -> dict[str, Comparison]:
        performance = self._simulator.performance
        rivals = {
            "chosen": self._chosen,
            "previous": previous if performance.knows(previous) else performance.base,
            "no batching": performance.unbatched(self._chosen),
            "rule of thumb": performance.rule_of_thumb(self._simulator.mix),
        }
        made = {settings: self._comparison(settings) for settings in set(filter(None, rivals.values()))}
        return {name: made[settings] for name, settings in rivals.items() if settings}

    @property
    def common_rate_rps(self) -> float:
        return self._rate_rps / 2 or LIGHT_LOAD_SHARE * self._simulator.capacity_rps(self._chosen)

    def candidates(self, finalists: Sequence[Settings]) -> list[Candidate]:
        def typical_ms(settings: Settings) -> float:
            latencies_ms = self._simulator.point(
                settings, self.common_rate_rps, self._count // 2
            ).latencies_ms
            return next(iter(latencies_ms.values()), 0.0)

        return [
            Candidate(settings.describe(), self.goodput_rps(settings), typical_ms(settings))
            for settings in dict.fromkeys([self._chosen, *finalists])
        ]

    def limited_by(self) -> Bottleneck:
        simulator, chosen = self._simulator, self._chosen
        forecast = self._forecast(chosen)
        alone = simulator.forecast(chosen, self._count, forecast, model_only=True)
        # Short runs of bursty traffic differ by more than the gain through chance alone.
        luck = math.exp(math.hypot(alone.error, forecast.error))
        is_limited = alone.goodput_rps > _LIMITED_GAIN * luck * forecast.goodput_rps
        return simulator.performance.overheads.busier if is_limited else "model"

    def nearest_targets_s(self, live: Sequence[Timings]) -> dict[str, float]:
        """Targets that a light load meets, both simulated and live, with some room."""
        simulator, mix = self._simulator, self._simulator.mix
        schedule = simulator.schedule(self._chosen, self._count).at_rate(self.common_rate_rps)
        runs = [simulator.simulate(self._chosen, schedule), *live]
        nearest = {}
        for index, own in enumerate(mix.classes):
            for target, limit_s in own.targets.limits_s.items():
                longest_s = max(_reached_s(timings, mix, index, target) for timings in runs)
                name = target if len(mix.classes) == 1 else f"{own.name} {target}"
                nearest[name] = max(limit_s, _round_up(longest_s * NEAREST_TARGET_MARGIN))
        return nearest

    def _comparison(self, settings: Settings) -> Comparison:
        goodput_rps, top_rps = self.goodput_rps(settings), self._simulator.capacity_rps(settings)
        if goodput_rps:
            top_rps = max(min(top_rps, 1.6 * goodput_rps), goodput_rps)
        rates_rps = top_rps * np.sqrt(np.linspace(0.005, 1, _CURVE_POINTS))
        curve = [
            self._simulator.point(settings, rate_rps, self._count // 2) for rate_rps in rates_rps.tolist()
        ]
        return Comparison(settings.describe(), goodput_rps, curve)


def _reached_s(timings: Timings, mix: Mix, index: int, target: str) -> float:
    targets = mix.classes[index].targets
    seconds = timings.by_target(target)[timings.classes == index]
    # A class's targets share its allowed misses between them.
    share = 1 - (1 - (targets.attainment or 0.5)) / len(targets.limits_s)
    return quantile(answered, share) if len(answered := seconds[np.isfinite(seconds)]) else 0.0


def _round_up(seconds: float) -> float:
    """To two significant digits."""
    if seconds <= 0:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return round(math.ceil(seconds / unit) * unit, 9)
