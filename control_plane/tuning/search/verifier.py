"""Chooses the trials that test one rate, and gives the verdict. It has no clock and no server."""

import math
from collections.abc import Callable
from typing import Generic

from control_plane.tuning.search.estimate import Forecast
from control_plane.tuning.search.ledger import Ledger
from control_plane.tuning.search.observation import Plan
from control_plane.tuning.search.planner import plan_trial
from control_plane.tuning.settings import Settings

# Of the budget. A trial is never cut to the size of a proof, since a short one hides a growing backlog.
_TRIAL_SHARE = 1 / 5
# So many disturbed trials that miss show that this machine cannot send the rate.
_MAX_DISTURBED = 3


def vague_forecast(rate_rps: float) -> Forecast:
    """For a model without a profile: only that someone thought it could carry this rate."""
    return Forecast(1.1 * rate_rps, 0.5, math.inf, 0.0)


class Verifier(Generic[Settings]):
    def __init__(
        self, ledger: Ledger[Settings], settings: Settings, rate_rps: float, total_s: float, seed: int
    ) -> None:
        self._ledger, self._settings, self._rate_rps = ledger, settings, rate_rps
        self._trial_s, self._seed = _TRIAL_SHARE * total_s, seed

    def next_trial(self, left_s: Callable[[], float]) -> Plan[Settings] | None:
        ledger, settings, rate_rps = self._ledger, self._settings, self._rate_rps
        tried = len(ledger.observations)
        if self.is_settled or tried - len(ledger.sample(settings, rate_rps)) >= _MAX_DISTURBED:
            return None
        forecast = ledger.forecaster.forecast(settings)
        if tried and left_s() < self._trial_s / 4:
            return None
        return plan_trial(
            ledger.mix, forecast, settings, rate_rps, self._trial_s, left_s(), self._seed + tried
        )

    @property
    def is_settled(self) -> bool:
        """Whether it is proven to hold, or proven not to."""
        arguments = self._settings, self._rate_rps
        return self._ledger.is_proven(*arguments) or self._ledger.is_refuted(*arguments)

    @property
    def holds(self) -> bool:
        """Short of a proof either way, whether the requests that were run had the SLA's share."""
        return self._ledger.passes(self._settings, self._rate_rps)

    @property
    def proof_budget_s(self) -> float | None:
        seconds = (
            math.inf if self.is_settled else self._ledger.seconds_to_settle(self._settings, self._rate_rps)
        )
        return max(seconds, 2 * self._trial_s / _TRIAL_SHARE) if math.isfinite(seconds) else None
