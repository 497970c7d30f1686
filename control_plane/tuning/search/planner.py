"""Chooses each live trial of a tune or a verification, and what to conclude. It has no clock and no server.

In a tune, the settings in force are the champion until a challenger beats them on the same arrivals. The rest
of the time goes to trials of the champion at the rate that is to be promised, which narrow its estimate and
add up to a proof.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic

from control_plane.tuning.budget import TRIAL_SHARE
from control_plane.tuning.search.estimate import MAX_MARGIN, Estimate, Forecast
from control_plane.tuning.search.evidence import allowed_share, live_tallies, misses_to_refute, worst
from control_plane.tuning.search.ledger import Ledger
from control_plane.tuning.search.observation import Observation, Plan
from control_plane.tuning.search.simulator import IDLE_SHARE
from control_plane.tuning.settings import Settings

# The half-width of the interval at which a tune is done. A challenger must also gain this much.
PRECISION = 0.03
# How likely it must be that a challenger gains at all.
_WINNING_ODDS = 0.8
MIN_REQUESTS, MAX_REQUESTS = 3, 250_000
LIGHT_LOAD_SHARE = 0.1
# Shares of the budget: of one run of a comparison, and after which no comparison begins.
_COMPARISON_SHARE, _EXPLORING_SHARE = 1 / 16, 0.45
# The last of the budget goes only to the rate that is to be promised.
_PROVING_SHARE = 0.3
# Rates are rungs of a ladder, so that trials meet at the same rate and add up.
_RUNG = 1.01
_ENCODING_S_PER_REQUEST = 1e-4
# Of a verification's budget. A trial is not cut to a proof's size, since a short one hides a backlog.
_VERIFYING_SHARE = 1 / 5
# So many disturbed trials that miss show that this machine cannot send the rate.
_MAX_DISTURBED = 3


@dataclass
class Standing(Generic[Settings]):
    """What the comparisons have decided. With the observations, it is all that a resumed tune needs."""

    champion: Settings
    # The goodput of each loser over the champion's, as they compared side by side.
    shares: list[tuple[Settings, float]] = field(default_factory=list)
    # The challenger's run of the comparison that is under way.
    second_run: Plan[Settings] | None = None
    is_second_due: bool = False


@dataclass(frozen=True)
class Promise(Generic[Settings]):
    settings: Settings
    rate_rps: float
    is_proven: bool
    estimate: Estimate

    @property
    def interval_rps(self) -> tuple[float, float]:
        return self.estimate.interval_rps(self.rate_rps)


class _TrialChooser(Generic[Settings]):
    def __init__(self, ledger: Ledger[Settings], total_s: float, seed: int, max_trials: int | None) -> None:
        self.ledger, self._total_s, self._seed, self._max_trials = ledger, total_s, seed, max_trials

    def _plan(
        self,
        settings: Settings,
        rate_rps: float,
        seconds: float,
        usable_s: float,
        like: Settings | None = None,
    ) -> Plan[Settings] | None:
        """Of about that many seconds, or as many as fit, by the forecast for these settings or for `like`."""
        ledger, forecast = self.ledger, self.ledger.forecaster.forecast(like or settings)
        # The last answers come after the last request is sent.
        sending_s = (usable_s - forecast.answer_s) / (1 + rate_rps * _ENCODING_S_PER_REQUEST)
        wanted = max(math.ceil(rate_rps * seconds), 2 * MIN_REQUESTS)
        if (count := int(min(wanted, rate_rps * sending_s, MAX_REQUESTS))) < MIN_REQUESTS:
            return None
        max_misses = misses_to_refute(ledger.mix, count, forecast.burst)
        return Plan(settings, rate_rps, count, self._seed + len(ledger.observations), False, max_misses)


class Planner(_TrialChooser[Settings]):
    def __init__(
        self,
        ledger: Ledger[Settings],
        standing: Standing[Settings],
        total_s: float,
        seed: int,
        max_trials: int | None = None,
    ) -> None:
        super().__init__(ledger, total_s, seed, max_trials)
        self.standing, self._is_exploring = standing, True
        self._trials_left = max_trials or math.inf

    def next_trial(
        self, left_s: Callable[[], float], activation_s: Callable[[Settings], float]
    ) -> Plan[Settings] | None:
        """`left_s` is asked after the simulations, which take time of their own."""
        if not self._trials_left:
            return None
        if self.standing.is_second_due:
            return self.standing.second_run
        if plan := self._comparison(left_s, activation_s):
            return plan
        settings = self.standing.champion
        estimate = self.ledger.estimate(settings)
        if self.is_hopeless:
            # The profile may have met a slow spell, so the model itself has the last word.
            rate_rps = LIGHT_LOAD_SHARE * estimate.forecast.capacity_rps
            if any(tried_rps <= 2 * rate_rps for tried_rps in self.ledger.rates_rps(settings)):
                return None
            seconds = min(_COMPARISON_SHARE * self._total_s, left_s() - activation_s(settings))
            plan = self._plan(settings, rate_rps, seconds, left_s() - activation_s(settings))
            return plan and replace(plan, max_misses=())
        promise = self.promise()
        rate_rps = self._aim_rps(estimate, promise)
        usable_s, trial_s = left_s() - activation_s(settings), TRIAL_SHARE * self._total_s
        if not promise and self._trials_left <= 2 and (failed_rps := self.ledger.rates_rps(settings)):
            # A low rate that passes is a better answer than none.
            return self._plan(settings, _rung_rps(min(rate_rps, failed_rps[0] / 2)), trial_s, usable_s)
        if promise and promise.rate_rps > _RUNG**2 * estimate.max_rps:
            # It stands only until a rate that the gateway can sustain has passed.
            promise = None
        if self._share_left(usable_s, after=1) > _PROVING_SHARE and (
            probe := self._probe(estimate, usable_s)
        ):
            return probe
        if promise and promise.is_proven and rate_rps > estimate.max_rps:
            return None
        if promise and _is_narrow(promise):
            to_settle_s = self.ledger.seconds_to_settle(settings, promise.rate_rps)
            if promise.is_proven or to_settle_s > 2 * self._total_s:
                return None
        if promise and (promise.is_proven or promise.rate_rps >= rate_rps):
            # More requests may fail an unproven rate after all, so time is kept to try a lower one.
            usable_s -= 0 if promise.is_proven else trial_s / 3
            if usable_s < trial_s / 3 or (self._trials_left == 1 and not promise.is_proven):
                return None
        else:
            trial_s = min(trial_s, max(usable_s / 2, trial_s / 4))
        return self._plan(settings, rate_rps, trial_s, usable_s)

    def observe(self, seen: Observation[Settings]) -> None:
        self.ledger.add([seen])
        self._trials_left -= 1
        if self.standing.is_second_due:
            self.standing.is_second_due = False
            self._judge(*self.ledger.observations[-2:])
        else:
            self.standing.is_second_due = seen.plan.compares

    def give_up_on_challenger(self) -> None:
        """For one that does not load or run."""
        self.standing.is_second_due = self._is_exploring = False

    @property
    def is_hopeless(self) -> bool:
        """Whether the champion misses even when it is all but idle."""
        estimate = self.ledger.estimate(self.standing.champion)
        return estimate.goodput_rps < IDLE_SHARE * estimate.forecast.capacity_rps

    def promise(self) -> Promise[Settings] | None:
        """Of the rates that passed live: the highest that is proven, or that the estimate vouches for."""
        ledger, settings = self.ledger, self.standing.champion
        estimate = ledger.estimate(settings)
        passed = [rate_rps for rate_rps in ledger.rates_rps(settings) if ledger.passes(settings, rate_rps)]
        if not passed or self.is_hopeless:
            return None
        likely = [rate_rps for rate_rps in passed if rate_rps <= _RUNG**2 * estimate.promise_rps]
        top_rps = min(estimate.goodput_rps, _RUNG**2 * estimate.max_rps)
        proven = [
            rate_rps for rate_rps in passed if rate_rps <= top_rps and ledger.is_proven(settings, rate_rps)
        ]
        # A proof far below the goodput is not the answer.
        if proven and max(proven) >= (1 - MAX_MARGIN) * max(likely, default=0):
            return Promise(settings, max(proven), True, estimate)
        return Promise(settings, max(likely, default=passed[0]), False, estimate)

    def proof_budget_s(self, promise: Promise[Settings]) -> float | None:
        """None if it is proven, or so near the edge that no sample would do."""
        seconds = self.ledger.seconds_to_settle(promise.settings, promise.rate_rps)
        if promise.is_proven or math.isinf(seconds):
            return None
        # A tune spends about this much of its budget before it settles on a rate.
        return max(seconds / (1 - _EXPLORING_SHARE), 1.5 * self._total_s)

    def _share_left(self, left_s: float, after: int = 0) -> float:
        """Of the budget, whether that is time or trials. Trials count from `after` more."""
        return (self._trials_left - after) / self._max_trials if self._max_trials else left_s / self._total_s

    def _aim_rps(self, estimate: Estimate, promise: Promise[Settings] | None) -> float:
        ledger, settings, aim_rps = self.ledger, self.standing.champion, estimate.promise_rps
        if promise and promise.is_proven:
            return _rung_rps(
                max(min(estimate.low_rps, estimate.max_rps / _RUNG), _RUNG * promise.rate_rps)
                * math.sqrt(_RUNG)
            )
        # Evidence at a rate is worth more than a rung or two, or than a gain that is small beside the doubt.
        min_share = min(_RUNG**-2, math.sqrt(estimate.low_rps / estimate.goodput_rps))
        if promise and min_share <= promise.rate_rps / aim_rps <= _RUNG**2:
            return promise.rate_rps
        rate_rps = _rung_rps(aim_rps)
        while ledger.sample(settings, rate_rps) and not ledger.passes(settings, rate_rps):
            rate_rps = _rung_rps(rate_rps / math.sqrt(_RUNG))
        return rate_rps

    def _comparison(
        self, left_s: Callable[[], float], activation_s: Callable[[Settings], float]
    ) -> Plan[Settings] | None:
        ledger, champion = self.ledger, self.standing.champion
        is_first = not self.standing.shares
        # A comparison takes two trials, and must leave one for its winner.
        if self._trials_left < 3 or (not is_first and self._share_left(left_s()) < 1 - _EXPLORING_SHARE):
            self._is_exploring = False
        if not (self._is_exploring and (challenger := ledger.forecaster.challenger(champion))):
            return None
        theirs, ours = ledger.estimate(challenger), ledger.estimate(champion)
        # Before any comparison the simulator is untested, so the challenger gets the benefit of the doubt.
        hoped_rps = theirs.quantile_rps(0.9) if is_first else theirs.goodput_rps
        if hoped_rps <= (1 + PRECISION) * ours.goodput_rps:
            # A champion whose estimate has since fallen may be challenged again.
            return None
        usable_s = (left_s() - activation_s(champion) - activation_s(challenger)) / 3
        # The better of them should pass, since an overload says little of either.
        rate_rps = _rung_rps(max(theirs.quantile_rps(0.1), ours.quantile_rps(0.1)))
        plan = self._plan(champion, rate_rps, _COMPARISON_SHARE * self._total_s, usable_s, challenger)
        self.standing.second_run = plan and replace(plan, settings=challenger, compares=True)
        return plan and replace(plan, compares=True)

    def _probe(self, estimate: Estimate, usable_s: float) -> Plan[Settings] | None:
        """Halves the interval, where a short trial can tell its ends apart. It adds nothing to a proof."""
        forecast, rate_rps = estimate.forecast, _rung_rps(estimate.goodput_rps)
        seconds = _COMPARISON_SHARE * self._total_s
        allowed = min(allowed_share(own.targets) * own.share for own in self.ledger.mix.classes)
        # So far above the goodput, the trial would have two bursts of misses more than it is allowed.
        resolution = math.log1p(2 * forecast.burst / (allowed * rate_rps * seconds)) / forecast.slope
        low_rps, high_rps = estimate.central_interval_rps
        if math.log(high_rps / low_rps) / 2 <= resolution + PRECISION:
            return None
        return self._plan(self.standing.champion, rate_rps, seconds, usable_s)

    def _judge(self, first: Observation[Settings], second: Observation[Settings]) -> None:
        """The challenger must miss no more on the same arrivals, and carry more by all that is known."""
        ledger, champion, challenger = self.ledger, first.plan.settings, second.plan.settings
        count = min(len(first.at_s), len(second.at_s))
        ours, theirs = (
            worst(live_tallies(seen.timings.first(count), ledger.mix, seen.answer_s)).miss_ratio
            for seen in (first, second)
        )
        ours_rps, estimate = ledger.estimate(champion).goodput_rps, ledger.estimate(challenger)
        theirs_rps, likely_rps = estimate.goodput_rps, estimate.quantile_rps(1 - _WINNING_ODDS)
        shares = [(settings, share) for settings, share in self.standing.shares if settings != challenger]
        if count and theirs <= ours and theirs_rps > (1 + PRECISION) * ours_rps and likely_rps > ours_rps:
            gain = ours_rps / theirs_rps
            self.standing.champion = challenger
            self.standing.shares = [
                *((settings, share * gain) for settings, share in shares),
                (champion, gain),
            ]
        else:
            self.standing.shares = [*shares, (challenger, min(theirs_rps / (ours_rps or math.inf), 1.0))]


def _rung_rps(rate_rps: float) -> float:
    """The rung at or below it, in the four digits that a tuned config records."""
    return float(f"{_RUNG ** math.floor(math.log(rate_rps, _RUNG)):.4g}")


def _is_narrow(promise: Promise[Settings]) -> bool:
    low_rps, high_rps = promise.interval_rps
    return high_rps - low_rps <= PRECISION * (high_rps + low_rps)


def vague_forecast(rate_rps: float) -> Forecast:
    """For a model without a profile: only that someone thought it could carry this rate."""
    return Forecast(1.1 * rate_rps, 0.5, math.inf, 0.0)


class Verifier(_TrialChooser[Settings]):
    """Chooses the trials that test one rate, and gives the verdict."""

    def __init__(
        self,
        ledger: Ledger[Settings],
        settings: Settings,
        rate_rps: float,
        total_s: float,
        seed: int,
        max_trials: int | None = None,
    ) -> None:
        super().__init__(ledger, total_s, seed, max_trials)
        self._settings, self._rate_rps = settings, rate_rps
        self._trial_s = (TRIAL_SHARE if max_trials else _VERIFYING_SHARE) * total_s

    def next_trial(self, left_s: Callable[[], float]) -> Plan[Settings] | None:
        ledger, settings, rate_rps = self.ledger, self._settings, self._rate_rps
        tried = len(ledger.observations)
        if self.is_settled or tried - len(ledger.sample(settings, rate_rps)) >= _MAX_DISTURBED:
            return None
        # `is_settled` has made the forecast, so the time that is left allows for it.
        if tried == self._max_trials or (tried and left_s() < self._trial_s / 4):
            return None
        return self._plan(settings, rate_rps, self._trial_s, left_s())

    @property
    def is_settled(self) -> bool:
        """Whether it is proven to hold, or proven not to."""
        arguments = self._settings, self._rate_rps
        return self.ledger.is_proven(*arguments) or self.ledger.is_refuted(*arguments)

    @property
    def holds(self) -> bool:
        """Short of a proof either way, whether the requests that were run had the SLA's share."""
        return self.ledger.passes(self._settings, self._rate_rps)

    @property
    def proof_budget_s(self) -> float | None:
        if self.is_settled:
            return None
        seconds = self.ledger.seconds_to_settle(self._settings, self._rate_rps)
        return max(seconds, 2 * self._total_s) if math.isfinite(seconds) else None
