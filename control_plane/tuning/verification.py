"""Proves a rate live. Its rules:

- A goodput is only ever a rate that passed a trial.
- Each trial corrects the cost model, and so the choice of the next.
- Settings that failed at a rate are never tried at that rate again: retrying until lucky proves nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from control_plane.load.statistics import Timings, quantile
from control_plane.tuning.budget import Budget
from control_plane.tuning.search import Prediction, Search
from control_plane.tuning.subject import Settings, Subject
from control_plane.tuning.trial import Trial, run_trial

# A rate right at the predicted edge would miss half the time.
MARGIN = 0.95
# A gain smaller than this is within the noise, and not worth another trial.
WORTHWHILE_GAIN = 1.07
BACK_OFF = 0.88
# Once a rate is proven, the trials end at this many.
MOST_TRIALS = 4
FEWEST_REQUESTS = 3
MOST_REQUESTS = 100_000
LIGHT_LOAD_SHARE = 0.1
NEAREST_TARGET_MARGIN = 1.3
# When time is short for a second try, a brief trial at a safe rate comes first, to fall back on.
_FALLBACK_RATE_SHARE = 0.75
_FALLBACK_TIME_SHARE = 0.15
_MAKING_A_REQUEST_S = 1e-4


@dataclass(frozen=True)
class Attempt(Generic[Settings]):
    settings: Settings
    trial: Trial


class Verification(Generic[Settings]):
    def __init__(
        self,
        subject: Subject[Settings],
        search: Search[Settings],
        finalists: list[Prediction[Settings]],
        budget: Budget,
        progress: Callable[[str], None],
    ) -> None:
        self.attempts: list[Attempt[Settings]] = []
        self.predictions = {each.settings: each for each in finalists}
        self._subject = subject
        self._search = search
        self._budget = budget
        self._progress = progress
        self._targets = subject.job.targets

    def prove(self) -> Attempt[Settings] | None:
        while plan := self._next_trial():
            self._run(*plan)
            self._predict_again()
        return self._best()

    def is_hopeless(self) -> bool:
        """Whether even a light load misses, in the simulator or live."""
        return all(
            self._target_rps(each) <= LIGHT_LOAD_SHARE * p.capacity_rps
            for each, p in self.predictions.items()
        )

    def nearest_targets_s(self) -> dict[str, float]:
        """Targets that a light load meets, both simulated and live, with some room."""
        settings = min(self.predictions, key=lambda each: self.predictions[each].idle_strain)
        rate_rps = LIGHT_LOAD_SHARE * self.predictions[settings].capacity_rps
        seen = []
        count = int(rate_rps * min(self._subject.trial_s / 2, self._usable_s(settings)))
        if count >= FEWEST_REQUESTS:
            seen.append(self._run(settings, rate_rps, min(count, MOST_REQUESTS), stop_early=False))
        seen.append(self._subject.simulate(settings, self._subject.draw(1000, rate_rps)))
        limits_s = self._targets.limits_s
        # The targets share the allowed misses between them.
        share = 1 - (1 - (self._targets.attainment or 0.5)) / max(len(limits_s), 1)
        nearest = {}
        for name, limit_s in limits_s.items():
            reached_s = max(
                filter(math.isfinite, (quantile(timings.by_target(name), share) for timings in seen))
            )
            nearest[name] = max(limit_s, _round_up(reached_s * NEAREST_TARGET_MARGIN))
        return nearest

    def _target_rps(self, settings: Settings) -> float:
        failed = [
            a.trial.rate_rps
            for a in self.attempts
            if not a.trial.passed and self._subject.shares_costs(a.settings, settings)
        ]
        # Repeated failures mean that the cost model is missing something, so back off faster.
        ceiling_rps = min(failed, default=math.inf) * BACK_OFF ** len(failed)
        return min(MARGIN * self.predictions[settings].goodput_rps, ceiling_rps)

    def _best(self) -> Attempt[Settings] | None:
        """The highest rate proven on a full sample; failing that, the largest sample."""

        def merit(attempt: Attempt[Settings]) -> tuple[int, bool, float]:
            rate_rps = attempt.trial.rate_rps
            # A pass that the corrected model puts down to luck counts only if there is no other.
            credible = self._credible(attempt)
            sample = min(attempt.trial.requests, self._targets.full_sample)
            return sample, credible, rate_rps if credible else -rate_rps

        return max((each for each in self.attempts if each.trial.passed), key=merit, default=None)

    def _credible(self, attempt: Attempt[Settings]) -> bool:
        return attempt.trial.rate_rps * MARGIN <= self._target_rps(attempt.settings)

    def _next_trial(self) -> tuple[Settings, float, int] | None:
        # The finalists are in order of preference, and a newcomer must be clearly better.
        top_rps = max(map(self._target_rps, self.predictions))
        tried = [attempt.settings for attempt in reversed(self.attempts)]
        settings = next(
            each for each in (*tried, *self.predictions) if self._target_rps(each) >= 0.98 * top_rps
        )
        rate_rps = self._target_rps(settings)
        best = self._best()
        if best and best.trial.requests >= self._targets.full_sample:
            sure = self._credible(best) and rate_rps < WORTHWHILE_GAIN * best.trial.rate_rps
            if sure or len(self.attempts) >= MOST_TRIALS:
                return None

        trial_s = min(self._subject.trial_s, self._budget.total_s / 8)
        wanted = min(max(self._targets.full_sample, math.ceil(rate_rps * trial_s)), MOST_REQUESTS)
        affordable = int(rate_rps * self._usable_s(settings) / (1 + rate_rps * _MAKING_A_REQUEST_S))
        count = min(wanted, affordable)
        if best is None and affordable < 2 * wanted:
            rate_rps *= _FALLBACK_RATE_SHARE
            safe_affordable = int(affordable * _FALLBACK_RATE_SHARE)
            count = min(
                max(int(safe_affordable * _FALLBACK_TIME_SHARE), 2 * FEWEST_REQUESTS), safe_affordable
            )
        elif best and count < self._targets.full_sample and count <= best.trial.requests:
            return None
        return (settings, rate_rps, count) if count >= FEWEST_REQUESTS else None

    def _usable_s(self, settings: Settings) -> float:
        """What is left for arrivals, after loading, planning, and the last answers."""
        overhead_s = self._subject.activation_s(settings) + 2 * self._search.prediction_s + 0.5
        return self._budget.left_s - overhead_s - self._drain_s(settings)

    def _drain_s(self, settings: Settings) -> float:
        prediction = self.predictions[settings]
        schedule = self._subject.draw(
            200, max(prediction.goodput_rps, LIGHT_LOAD_SHARE * prediction.capacity_rps)
        )
        timings = self._subject.simulate(settings, schedule)
        return 1.5 * quantile(timings.first_output_s + timings.tpot_s * schedule.output_tokens, 0.95)

    def _run(self, settings: Settings, rate_rps: float, count: int, *, stop_early: bool = True) -> Timings:
        subject = self._subject
        described = ", ".join(f"{key} {value}" for key, value in subject.describe(settings).items())
        self._progress(
            f"trying {rate_rps:.3g} requests/s live, {count} requests, {count / rate_rps:.0f}s ({described})"
        )
        subject.activate(settings)
        subject.warm_up(self._budget)
        schedule = self._search.typical_schedule(settings, count, rate_rps)
        calls = subject.calls(schedule)
        limit_s = min(self._budget.left_s - 0.3, 2 * schedule.duration_s + 10 * self._drain_s(settings) + 10)
        trial, run = run_trial(
            subject.live.address, schedule, calls, self._targets, limit_s, stop_early=stop_early
        )
        subject.live.require_running()
        self.attempts.append(Attempt(settings, trial))
        self._progress(f"{trial.verdict}: {trial.met} of {trial.requests} requests met the targets")
        if trial.driver_trouble:
            self._progress(trial.driver_trouble)
        subject.learn(settings, schedule, run)
        return Timings.of(run)

    def _predict_again(self) -> None:
        if self._budget.left_s > 2 * len(self.predictions) * self._search.prediction_s:
            self.predictions = {each: self._search.predict(each) for each in self.predictions}


def _round_up(seconds: float) -> float:
    """To two significant digits."""
    if seconds <= 0:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return round(math.ceil(seconds / unit) * unit, 9)
