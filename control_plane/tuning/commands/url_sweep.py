"""Sweeps an LLM at an OpenAI-compatible URL, which has rates and concurrencies to try but no settings."""

import itertools
import time
from collections.abc import Callable

from control_plane.errors import BadInput, HeadwayError
from control_plane.tuning.live.trial import run_callers
from control_plane.tuning.live.url_model import PATIENCE_S, UrlModel
from control_plane.tuning.request import Grid, TuneRequest
from control_plane.tuning.result import SweepPoint, SweepResult


def sweep_url(
    request: TuneRequest, grid: Grid, url: str, key: str | None, progress: Callable[[str], None]
) -> SweepResult:
    if len(request.models) != 1 or not (grid.rates_rps or grid.concurrencies):
        raise BadInput("--url needs one --model, and a --rate or a --concurrency")
    if grid.settings or grid.bare or request.triton or request.input_data:
        raise BadInput("--url takes no --set, --bare, --triton or --input-data")
    model, started_at = UrlModel(request, url, key), time.monotonic()
    points: list[SweepPoint] = []
    error, limit_s = None, 2 * grid.duration_s + PATIENCE_S
    for rate_rps, callers in grid.loads(grid.rates_rps):
        progress(f"{model.name}: " + (f"{rate_rps:g} requests/s" if rate_rps else f"{callers} at once"))
        count = max(1, round(rate_rps * grid.duration_s)) if rate_rps else max(2000, callers or 1)
        schedule = model.draw(count, rate_rps or 1)
        if callers:
            calls = itertools.cycle(model.calls(schedule))
            trial, run = run_callers(
                model.server, calls, callers, model.mix, grid.duration_s, limit_s, streaming=True
            )
        else:
            trial, run = model.try_rate(schedule, lambda: limit_s)
        if not any(outcome.finished for outcome in run.outcomes):
            error = HeadwayError(f"{url} answered no request for '{model.name}': {trial.verdict}")
            break
        progress(f"{model.name}: {trial.verdict}; {trial.met} of {trial.requests} requests met the targets")
        points.append(SweepPoint({}, rate_rps, callers, trial))
    if error and not points:
        raise error
    setup = model.setup(f"sweep-url-{request.name}")
    return SweepResult(setup, time.monotonic() - started_at, points, {}, model.notes, error=error)
