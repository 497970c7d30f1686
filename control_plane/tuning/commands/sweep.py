"""Measures a grid of settings, rates and concurrencies live, and resumes where it was interrupted."""

import itertools
from dataclasses import replace
from typing import Any, Generic

import numpy as np

from control_plane.errors import BadInput, HeadwayError
from control_plane.triton.connection import LoadFailed
from control_plane.tuning.budget import UNLIMITED, Budget
from control_plane.tuning.commands.trials import Progress, in_brief
from control_plane.tuning.kinds.opening import choose_jobs, make_ready, opened
from control_plane.tuning.live.deployment import Rejected
from control_plane.tuning.live.endpoint import URL_TIMEOUT_S, Endpoint, UrlModel, setup_of
from control_plane.tuning.request import MAX_REQUESTS, Grid, TuneRequest
from control_plane.tuning.result import Setup, SweepPoint, SweepResult
from control_plane.tuning.settings import Settings, in_brackets, in_words
from control_plane.tuning.storage.stored import Stored, digest, journal_path, measurement_key, model_key
from control_plane.tuning.storage.tuned_configs import config_texts

# Of what the model carries at most, the rates of a sweep that names none.
DEFAULT_LOADS = (0.25, 0.5, 0.7, 0.85, 1.0)
_CAPACITY_CALLERS = 32
_MAX_CAPACITY_S = 5.0
# By a digest of a point's settings, load and duration.
_Points = dict[str, SweepPoint]


def sweep(request: TuneRequest, grid: Grid, progress: Progress) -> SweepResult:
    if len(request.models) > 1:
        raise BadInput("--model: a sweep takes one model")
    job, *others = choose_jobs(request)
    if others:
        raise BadInput(f"a sweep takes one model: name it with --model, such as '{job.model}'")
    make_ready([job], progress)
    budget = Budget(job.model, UNLIMITED)
    sweeping: _Sweep[Any] | None = None
    error = None
    try:
        with opened(job, budget, bare=grid.bare) as model:
            setup = setup_of(job, model, f"sweep-{request.name}")
            key = digest(model_key(job), measurement_key(model), model.mix, request.seed, grid.bare)
            journal = Stored(journal_path(job, "sweep"), _Points, key)
            drain_s = max(min(5 * model.mix.first_output_s, 60), 30)
            sweeping = _Sweep(model, grid, budget, job.reporting(progress), drain_s, journal)
            sweeping.run()
    except HeadwayError as trouble:
        if not (sweeping and sweeping.points):
            raise
        error = trouble
    result = sweeping.result(setup, error)
    best = next((settings for settings, point in sweeping.points if point is result.best), None)
    return replace(result, config_texts=config_texts(model, best)) if best else result


def sweep_url(request: TuneRequest, grid: Grid, url: str, key: str | None, progress: Progress) -> SweepResult:
    """Of an LLM at an OpenAI-compatible URL, which has loads to try but no settings."""
    if len(request.models) != 1 or not (grid.rates_rps or grid.concurrencies):
        raise BadInput("--url needs one --model, and a --rate or a --concurrency")
    if grid.settings or grid.bare or request.triton or request.input_data:
        raise BadInput("--url takes no --set, --bare, --triton or --input-data")
    model = UrlModel(request, url, key)
    job, drain_s = model.job, grid.duration_s + URL_TIMEOUT_S
    sweeping = _Sweep(model, grid, Budget(job.model, UNLIMITED), job.reporting(progress), drain_s, None)
    try:
        sweeping.run()
    except HeadwayError as error:
        # A point without any answer shows a wrong address or key, and nothing of the model.
        sweeping.points = [visited for visited in sweeping.points if visited[1].trial.throughput_rps]
        if not sweeping.points:
            raise
        return sweeping.result(model.setup("sweep"), error)
    return sweeping.result(model.setup("sweep"), None)


class _Sweep(Generic[Settings]):
    def __init__(
        self,
        model: Endpoint[Settings],
        grid: Grid,
        budget: Budget,
        progress: Progress,
        drain_s: float,
        journal: Stored[_Points] | None,
    ) -> None:
        """Answers may come for `drain_s` after a rate's last request. Only a `journal` lets it resume."""
        self.points: list[tuple[Settings, SweepPoint]] = []
        self._model, self._grid, self._budget, self._progress = model, grid, budget, progress
        self._drain_s, self._journal = drain_s, journal
        self._combinations = list(
            dict.fromkeys(
                model.previous.changed(dict(zip(grid.settings, values, strict=True)))
                for values in itertools.product(*grid.settings.values())
            )
        )
        self._done: _Points = (journal.read() if journal and not model.job.request.fresh else None) or {}
        self._seed = int(model.random.integers(2**63))

    def run(self) -> None:
        if self._done:
            said = f"resumed an unfinished sweep, of which {len(self._done)} points were done"
            self._model.notes.append(said)
            self._progress(said)
        loads = self._grid.loads(self._rates_rps())
        left_out = []
        for settings in self._combinations:
            try:
                for rate_rps, callers in loads:
                    load = f"{rate_rps:g} requests/s" if rate_rps else f"{callers} at once"
                    place = f"{len(self.points) + 1} of {len(self._combinations) * len(loads)}"
                    self._progress(f"{place}: {load}{in_brackets(settings)}")
                    self._visit(settings, rate_rps, callers, self._grid.duration_s, self.points)
            except (LoadFailed, Rejected) as error:
                # The next settings may be fine.
                self._progress(str(error))
                left_out.append(f"with {in_words(settings)}, {error}")
        if self._journal:
            self._journal.path.unlink(missing_ok=True)
        if left_out:
            more = f" (and {len(left_out) - 1} more settings failed)" if len(left_out) > 1 else ""
            raise HeadwayError(left_out[0] + more)

    def result(self, setup: Setup, error: HeadwayError | None) -> SweepResult:
        points, existing = [point for _, point in self.points], self._model.previous.describe()
        return SweepResult(setup, self._budget.spent_s, points, existing, self._model.all_notes, error=error)

    def _rates_rps(self) -> list[float]:
        """With none named, a trace's own rate, or else steps up to what the model carries."""
        grid, trace = self._grid, self._model.job.workload.replay
        if grid.rates_rps or grid.concurrencies:
            return list(grid.rates_rps)
        if trace and trace.rate_rps:
            return [min(trace.rate_rps, MAX_REQUESTS / grid.duration_s)]
        self._progress("finding how much it carries")
        seconds = min(grid.duration_s, _MAX_CAPACITY_S)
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
        model, key = self._model, digest(settings, rate_rps, callers, seconds)
        if point := self._done.get(key):
            results.append((settings, point))
            return point
        model.activate(settings, self._budget)
        # Settings are compared on the same requests. A model without any gets new texts at each
        # point, since it is never restarted, and its prefix cache would know the old ones.
        if settings.describe():
            model.random = np.random.default_rng(self._seed)
        if rate_rps:
            schedule = model.draw(max(1, round(rate_rps * seconds)), rate_rps)
            limit_s = schedule.duration_s + max(schedule.duration_s, self._drain_s)
            trial, run = model.try_rate(schedule, lambda: limit_s)
        else:
            trial, run = model.try_callers(callers or 1, seconds)
        results.append((settings, point := SweepPoint(settings.describe(), rate_rps, callers, trial)))
        self._progress(in_brief(trial))
        model.require_sound(run)
        self._done[key] = point
        if self._journal:
            self._journal.write(self._done)
        return point
