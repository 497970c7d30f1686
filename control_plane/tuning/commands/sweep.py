"""Measures a grid of settings, rates and concurrencies live, and resumes where it was interrupted."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from control_plane.errors import BadInput, HeadwayError
from control_plane.triton.connection import LoadFailed
from control_plane.tuning.budget import Budget
from control_plane.tuning.job import choose_jobs, make_ready
from control_plane.tuning.kinds.opening import notes_of, opened, setup_of
from control_plane.tuning.live.deployment import Rejected
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.request import MAX_REQUESTS, Grid, TuneRequest
from control_plane.tuning.result import SweepPoint, SweepResult
from control_plane.tuning.settings import Settings, in_words
from control_plane.tuning.storage.stored import Stored, digest, journal_path, measurement_key, model_key
from control_plane.tuning.storage.tuned_configs import config_texts

Progress = Callable[[str], None]
# Of what the model carries at most, the rates of a sweep that names none.
DEFAULT_LOADS = (0.25, 0.5, 0.7, 0.85, 1.0)
_CAPACITY_CALLERS = 32
_CAPACITY_MOST_S = 5.0
# By a digest of a point's settings, load and duration.
_Points = dict[str, SweepPoint]


def sweep(request: TuneRequest, grid: Grid, progress: Progress) -> SweepResult:
    if len(request.models) > 1:
        raise BadInput("--model: a sweep takes one model")
    job, *others = choose_jobs(request)
    if others:
        raise BadInput(f"a sweep takes one model: name it with --model, such as '{job.model}'")
    make_ready([job], progress)
    budget = Budget(job.model, math.inf)
    sweeping: _Sweep[Any] | None = None
    try:
        with opened(job, budget, bare=grid.bare) as live_model:
            sweeping = _Sweep(live_model, grid, budget, job.reporting(progress))
            sweeping.run()
    except HeadwayError as error:
        if not (sweeping and sweeping.points):
            raise
        return replace(sweeping.result(), error=error)
    return sweeping.result()


class _Sweep(Generic[Settings]):
    def __init__(
        self, live_model: LiveModel[Settings], grid: Grid, budget: Budget, progress: Progress
    ) -> None:
        self.points: list[tuple[Settings, SweepPoint]] = []
        self._live_model, self._grid, self._budget, self._progress = live_model, grid, budget, progress
        job = live_model.job
        self._combinations = list(
            dict.fromkeys(
                live_model.previous.changed(dict(zip(grid.settings, values, strict=True)))
                for values in itertools.product(*grid.settings.values())
            )
        )
        self._setup = setup_of(job, live_model, f"sweep-{job.request.name}")
        key = digest(model_key(job), measurement_key(live_model), live_model.mix, job.request.seed, grid.bare)
        self._journal = Stored(journal_path(job, "sweep"), _Points, key)
        self._done: _Points = (None if job.request.fresh else self._journal.read()) or {}
        # The same for every point, so that settings are compared on the same requests.
        self._seed = int(live_model.random.integers(2**63))

    def run(self) -> None:
        if self._done:
            self._live_model.notes.append(
                said := f"resumed an unfinished sweep, of which {len(self._done)} points were done"
            )
            self._progress(said)
        loads = self._grid.loads(self._rates_rps())
        left_out = []
        for settings in self._combinations:
            try:
                for rate_rps, callers in loads:
                    self._progress(
                        f"{len(self.points) + 1} of {len(self._combinations) * len(loads)}: "
                        + _in_words(settings, rate_rps, callers)
                    )
                    self._visit(settings, rate_rps, callers, self._grid.duration_s, self.points)
            except (LoadFailed, Rejected) as error:
                # The next settings may be fine.
                self._live_model.forget_activation()
                self._progress(str(error))
                left_out.append(f"with {in_words(settings)}, {error}")
        self._journal.remove()
        if left_out:
            more = f" (and {len(left_out) - 1} more settings failed)" if len(left_out) > 1 else ""
            raise HeadwayError(left_out[0] + more)

    def result(self) -> SweepResult:
        live_model = self._live_model
        result = SweepResult(
            self._setup,
            self._budget.spent_s,
            [point for _, point in self.points],
            live_model.previous.describe(),
            notes_of(live_model.job, live_model),
        )
        best = next((settings for settings, point in self.points if point is result.best), None)
        return replace(result, config_texts=config_texts(live_model, best)) if best else result

    def _rates_rps(self) -> list[float]:
        """With none named, a trace's own rate, or else steps up to what the model carries."""
        grid, trace = self._grid, self._live_model.job.workload.replay
        if grid.rates_rps or grid.concurrencies:
            return list(grid.rates_rps)
        if trace and trace.rate_rps:
            return [min(trace.rate_rps, MAX_REQUESTS / grid.duration_s)]
        self._progress("finding how much it carries")
        seconds = min(grid.duration_s, _CAPACITY_MOST_S)
        point = self._visit(self._combinations[0], None, _CAPACITY_CALLERS, seconds, [])
        return [float(f"{share * point.trial.throughput_rps:.3g}") for share in DEFAULT_LOADS]

    def _visit(
        self,
        settings: Settings,
        rate_rps: float | None,
        callers: int | None,
        seconds: float,
        results: list[tuple[Settings, SweepPoint]],
    ) -> SweepPoint:
        live_model, key = self._live_model, digest(settings, rate_rps, callers, seconds)
        if point := self._done.get(key):
            results.append((settings, point))
            return point
        live_model.activate(settings, self._budget)
        live_model.random = np.random.default_rng(self._seed)
        if rate_rps:
            schedule = live_model.draw(max(1, round(rate_rps * seconds)), rate_rps)
            limit_s = schedule.duration_s + max(
                schedule.duration_s, min(5 * live_model.mix.first_output_s, 60), 30
            )
            trial, run = live_model.try_rate(schedule, lambda: limit_s)
        else:
            trial, run = live_model.try_callers(callers or 1, seconds)
        results.append((settings, point := SweepPoint(settings.describe(), rate_rps, callers, trial)))
        self._progress(f"{trial.verdict}; {trial.met} of {trial.requests} requests met the targets")
        live_model.require_sound(run)
        self._done[key] = point
        self._journal.write(self._done)
        return point


def _in_words(settings: Settings, rate_rps: float | None, callers: int | None) -> str:
    load = f"{rate_rps:g} requests/s" if rate_rps else f"{callers} at once"
    return f"{load} ({in_words(settings)})"
