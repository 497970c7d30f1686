"""Runs the tuner's live trials, learns from each, and keeps them so that an interrupted tune can resume."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from control_plane.load.statistics import Timings, attainment_interval, quantile
from control_plane.spec.mix import Mix
from control_plane.tuning.budget import Budget
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.result import Trial
from control_plane.tuning.search.candidates import Search
from control_plane.tuning.settings import Settings, in_words


@dataclass(frozen=True)
class Attempt(Generic[Settings]):
    settings: Settings
    trial: Trial
    # One miss fails a small sample, and yet says little against its rate.
    refutes_rate: bool
    predicted_rps: float = 0.0  # for these settings, before any trial
    predicted_ms: dict[str, float] = field(default_factory=dict)
    reached_s: dict[str, float] = field(default_factory=dict)


class Attempts(Generic[Settings]):
    def __init__(
        self,
        live_model: LiveModel[Settings],
        search: Search[Settings],
        budget: Budget,
        progress: Callable[[str], None],
        keep: Callable[[], None],
    ) -> None:
        self.made: list[Attempt[Settings]] = []
        self.first_predictions_rps: dict[Settings, float] = {}
        self._live_model, self._search, self._budget = live_model, search, budget
        self._progress, self._keep = progress, keep

    def activation_s(self, settings: Settings) -> float:
        return self._live_model.activation_s(settings)

    def make(
        self, settings: Settings, rate_rps: float, count: int, limit_s: float, *, stop_early: bool
    ) -> Attempt[Settings]:
        live_model, search, mix = self._live_model, self._search, self._live_model.mix
        self._progress(
            f"trying {rate_rps:.3g} requests/s live, {count} requests, {count / rate_rps:.0f}s "
            f"({in_words(settings)})"
        )
        live_model.activate(settings, self._budget)
        if (seed := live_model.job.request.seed) is not None:
            # How much the search drew depends on the machine's speed, and must not show in a trial.
            live_model.random = search.random = np.random.default_rng([seed, len(self.made) + 1])
        schedule = search.typical(settings, count, rate_rps)
        predicted_ms = search.simulate(settings, schedule).percentiles_ms(streaming=search.twin.streams)
        trial, run = live_model.try_rate(
            schedule, min(limit_s, self._budget.left_s - 0.3), stop_early=stop_early
        )
        self._progress(f"{trial.verdict}; {trial.met} of {trial.requests} requests met the targets")
        if trial.driver_trouble:
            self._progress(trial.driver_trouble)
        shares = {each.name: each.targets.attainment or 1 for each in mix.classes}
        telling = count >= mix.full_sample or any(
            attainment_interval(each.met, each.requests)[1] < shares[each.name] for each in trial.classes
        )
        attempt = Attempt(
            settings,
            trial,
            telling and not trial.passed,
            self.first_predictions_rps.get(settings, 0.0),
            predicted_ms,
            reached_s(Timings.of(run), mix),
        )
        self.made.append(attempt)
        try:
            live_model.require_sound(run)
            search.twin.learn(settings, schedule, run, mix)
        finally:
            self._keep()
        return attempt


def target_name(mix: Mix, class_name: str, target: str) -> str:
    return target if len(mix.classes) == 1 else f"{class_name} {target}"


def reached_s(timings: Timings, mix: Mix) -> dict[str, float]:
    """The targets that this run would just have met."""
    reached = {}
    for each, own in timings.by_class(mix):
        # A class's targets share its allowed misses between them.
        share = 1 - (1 - (each.targets.attainment or 0.5)) / len(each.targets.limits_s)
        for target in each.targets.limits_s:
            if math.isfinite(seconds := quantile(own.by_target(target), share)):
                reached[target_name(mix, each.name, target)] = seconds
    return reached
