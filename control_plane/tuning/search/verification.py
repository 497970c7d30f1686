"""Proves a rate live. Its rules:

- A goodput is only ever a rate that passed a trial.
- Each trial corrects the cost model, and so the choice of the next.
- A rate that has clearly failed is never tried again: retrying until lucky proves nothing.
"""

import contextlib
import math
from typing import Generic

from control_plane.tuning.budget import Budget, OutOfTime
from control_plane.tuning.search.attempts import Attempt, Attempts, reached_s, target_name
from control_plane.tuning.search.candidates import Prediction, Search
from control_plane.tuning.settings import Settings

# A rate right at the predicted edge would miss half the time.
MARGIN = 0.95
# A gain smaller than this is within the noise, and not worth another trial.
WORTHWHILE_GAIN = 1.07
BACK_OFF = 0.88
MAX_TRIALS_AFTER_A_PROOF = 2
MIN_REQUESTS = 3
MAX_REQUESTS = 100_000
LIGHT_LOAD_SHARE = 0.1
NEAREST_TARGET_MARGIN = 1.3
_FAILURES_TO_GIVE_UP = 3
# One stall of the machine can make the cost model far too gloomy. So after this many failures, the next
# rate is still at least this share of the first that failed.
_FLOORS = {1: 0.85, 2: 0.65}
# When time is short for a second try, a brief trial at a safe rate comes first, to fall back on.
_FALLBACK_RATE_SHARE = 0.75
_FALLBACK_TIME_SHARE = 0.15
_MAKING_A_REQUEST_S = 1e-4
# A pass cannot show that the simulator was too gloomy. So if the first trial is a large sample within this
# share of its targets, one higher rate is tried whatever the simulator says.
_ROOMY_SHARE, _ROOMY_SAMPLES, _CLIMB = 0.85, 2, 1.09


class Verification(Generic[Settings]):
    def __init__(
        self,
        live: Attempts[Settings],
        search: Search[Settings],
        finalists: list[Prediction[Settings]],
        budget: Budget,
    ) -> None:
        self.attempts = live.made
        self._predictions = {each.settings: each for each in finalists}
        for earlier in self.attempts:
            self._predictions.setdefault(earlier.settings, search.predict(earlier.settings))
        self._live, self._search, self._budget = live, search, budget
        self._twin, self._mix = search.twin, search.mix
        self._light_attempt: Attempt[Settings] | None = None

    def prove(self) -> Attempt[Settings] | None:
        """None means that the targets cannot be met."""
        with contextlib.suppress(OutOfTime):
            if self._is_hopeless():
                # The profile may have met a slow spell, so the model itself has the last word.
                self._try_light_load()
            while not self._is_hopeless() and (plan := self._next_trial()):
                self._run(*plan)
            if self._is_hopeless():
                self._try_light_load()
        if self._is_hopeless():
            return None
        if best := self._best():
            return best
        raise self._budget.exhausted("passed a live trial")

    @property
    def tried_light_load(self) -> bool:
        return self._light_attempt is not None

    def nearest_targets_s(self) -> dict[str, float]:
        """Targets that a light load meets, both simulated and live, with some room."""
        settings, rate_rps = self._light_load()
        schedule = self._search.draw(max(self._search.long_run_requests, 50), rate_rps)
        seen = [reached_s(self._search.simulate(settings, schedule), self._mix)]
        seen += [self._light_attempt.reached_s] if self._light_attempt else []
        nearest = {}
        for each in self._mix.classes:
            for target, limit_s in each.targets.limits_s.items():
                name = target_name(self._mix, each.name, target)
                longest_s = max(reached.get(name, 0) for reached in seen)
                nearest[name] = max(limit_s, _round_up(longest_s * NEAREST_TARGET_MARGIN))
        return nearest

    def _is_hopeless(self) -> bool:
        """Whether even a light load misses, in the simulator or live."""
        if any(map(self._is_proof, self.attempts)):
            return False
        if not any(map(self._target_rps, self._predictions)):
            return True
        refuted = [each.trial.rate_rps for each in self.attempts if each.refutes_rate]
        return (
            len(refuted) >= _FAILURES_TO_GIVE_UP
            and min(refuted) <= self._light_load()[1]
            and not self._best()
        )

    def _light_load(self) -> tuple[Settings, float]:
        least_strained = min(self._predictions.values(), key=lambda each: each.idle_strain)
        return least_strained.settings, LIGHT_LOAD_SHARE * least_strained.capacity_rps

    def _try_light_load(self) -> None:
        settings, rate_rps = self._light_load()
        count = min(
            self._affordable(settings, rate_rps), int(rate_rps * self._twin.trial_s / 2), MAX_REQUESTS
        )
        if not self._light_attempt and count >= MIN_REQUESTS:
            self._light_attempt = self._run(settings, rate_rps, count, stop_early=False)

    def _is_proof(self, attempt: Attempt[Settings]) -> bool:
        return attempt.trial.passed and attempt.trial.requests >= min(self._mix.full_sample, MAX_REQUESTS)

    def _target_rps(self, settings: Settings) -> float:
        alike = [each for each in self.attempts if self._twin.shares_costs(each.settings, settings)]
        refuted = [each.trial.rate_rps for each in alike if each.refutes_rate]
        lowest_rps = min(refuted, default=math.inf)
        if proven := [each.trial.rate_rps for each in alike if self._is_proof(each)]:
            ceiling_rps = min(lowest_rps * BACK_OFF, math.sqrt(lowest_rps * max(proven)))
        else:
            # Repeated failures mean that the cost model is missing something, so back off faster.
            ceiling_rps = lowest_rps * BACK_OFF ** len(refuted)
        predicted_rps = MARGIN * self._predictions[settings].goodput_rps
        failed_rps = [each.trial.rate_rps for each in alike if not each.trial.passed]
        if len(failed_rps) in _FLOORS and alike[0].predicted_rps >= failed_rps[0]:
            predicted_rps = max(predicted_rps, _FLOORS[len(failed_rps)] * failed_rps[0])
        if alike and alike[0].settings == settings and self._has_room(alike[0]):
            predicted_rps = max(predicted_rps, _CLIMB * alike[0].trial.rate_rps)
        return min(predicted_rps, ceiling_rps)

    def _has_room(self, attempt: Attempt[Settings]) -> bool:
        if not attempt.trial.passed or attempt.trial.requests < _ROOMY_SAMPLES * self._mix.full_sample:
            return False
        return all(
            each.targets.attainment is not None
            and attempt.reached_s.get(target_name(self._mix, each.name, target), math.inf)
            < _ROOMY_SHARE * limit_s
            for each in self._mix.classes
            for target, limit_s in each.targets.limits_s.items()
        )

    def _best(self) -> Attempt[Settings] | None:
        """The highest rate proven on a full sample; failing that, the largest sample."""

        def merit(attempt: Attempt[Settings]) -> tuple[int, bool, float]:
            # A pass that the corrected model puts down to luck counts only if there is no other.
            credible, rate_rps = self._credible(attempt), attempt.trial.rate_rps
            sample = min(attempt.trial.requests, self._mix.full_sample)
            return sample, credible, rate_rps if credible else -rate_rps

        return max((each for each in self.attempts if each.trial.passed), key=merit, default=None)

    def _credible(self, attempt: Attempt[Settings]) -> bool:
        return attempt.trial.rate_rps <= WORTHWHILE_GAIN * self._target_rps(attempt.settings)

    def _next_trial(self) -> tuple[Settings, float, int] | None:
        # The finalists are in order of preference, and a newcomer must be clearly better.
        top_rps = max(map(self._target_rps, self._predictions))
        tried = [attempt.settings for attempt in reversed(self.attempts)]
        settings = next(
            each for each in (*tried, *self._predictions) if self._target_rps(each) >= 0.98 * top_rps
        )
        rate_rps, full_sample = self._target_rps(settings), self._mix.full_sample
        trial_s = min(self._twin.trial_s, self._budget.total_s / 8)
        wanted = min(max(full_sample, math.ceil(rate_rps * trial_s)), MAX_REQUESTS)
        affordable = self._affordable(settings, rate_rps)
        count, best = min(wanted, affordable), self._best()

        if best and self._is_proof(best):
            trials_since = len(self.attempts) - 1 - list(map(self._is_proof, self.attempts)).index(True)
            sure = self._credible(best) and rate_rps < WORTHWHILE_GAIN * best.trial.rate_rps
            # A trial much shorter than the others could hide a growing backlog.
            too_short = count < max(full_sample, wanted / 2)
            if sure or too_short or trials_since >= MAX_TRIALS_AFTER_A_PROOF:
                return None
        elif best:
            if count <= best.trial.requests:
                return None
        elif affordable < 2 * wanted:
            spare = _FALLBACK_TIME_SHARE * affordable
            if affordable >= full_sample:
                spare = min(spare, 0.8 * (affordable - full_sample))
            if affordable < full_sample or spare >= 2 * MIN_REQUESTS:
                lowest_rps = min([rate_rps, *(each.trial.rate_rps for each in self.attempts)])
                share = _FALLBACK_RATE_SHARE * lowest_rps / rate_rps if rate_rps else 0
                count = min(max(int(spare * share), 2 * MIN_REQUESTS), int(affordable * share))
                rate_rps *= share
        return (settings, rate_rps, count) if count >= MIN_REQUESTS else None

    def _affordable(self, settings: Settings, rate_rps: float) -> int:
        """How many requests fit in what is left after loading, planning and the last answers."""
        overhead_s = self._live.activation_s(settings) + 2 * self._search.prediction_s + 0.5
        usable_s = self._budget.left_s - overhead_s - 1.5 * self._predictions[settings].answer_s
        return max(0, int(rate_rps * usable_s / (1 + rate_rps * _MAKING_A_REQUEST_S)))

    def _run(
        self, settings: Settings, rate_rps: float, count: int, *, stop_early: bool = True
    ) -> Attempt[Settings]:
        limit_s = 2 * count / rate_rps + 15 * self._predictions[settings].answer_s + 10
        attempt = self._live.make(settings, rate_rps, count, limit_s, stop_early=stop_early)
        if self._budget.left_s > 2 * len(self._predictions) * self._search.prediction_s:
            self._predictions = {each: self._search.predict(each) for each in self._predictions}
        return attempt


def _round_up(seconds: float) -> float:
    """To two significant digits."""
    if seconds <= 0:
        return 0.0
    unit = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return round(math.ceil(seconds / unit) * unit, 9)
