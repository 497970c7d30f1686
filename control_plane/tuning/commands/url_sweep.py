"""Sweeps an LLM at an OpenAI-compatible URL, which has rates and concurrencies to try but no settings."""

import itertools
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from control_plane.engine.manifest import TOKENIZER_FILE
from control_plane.errors import BadInput, HeadwayError
from control_plane.load.driver import Server
from control_plane.load.openai_calls import CompletionMaker
from control_plane.load.schedule import draw_schedule
from control_plane.load.texts import NO_TOKENIZER, TextMaker
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.opening import notes_of, setup_of
from control_plane.tuning.live.trial import run_callers, run_trial
from control_plane.tuning.request import Grid, TuneRequest
from control_plane.tuning.result import SweepPoint, SweepResult

_PATIENCE_S = 60.0
# The server's own limit is unknown, and it refuses what is too long.
_CONTEXT_TOKENS = 1 << 20


def sweep_url(
    request: TuneRequest, grid: Grid, url: str, key: str | None, progress: Callable[[str], None]
) -> SweepResult:
    if len(request.models) != 1 or not (grid.rates_rps or grid.concurrencies):
        raise BadInput("--url needs one --model, and a --rate or a --concurrency")
    if grid.settings or grid.bare or request.triton or request.input_data:
        raise BadInput("--url takes no --set, --bare, --triton or --input-data")
    (name,), started_at = request.models, time.monotonic()
    job = Job(request, name.replace("/", "--"))
    mix, server, exported = job.mix(streaming=True), Server(url, _PATIENCE_S), job.exported
    texts = TextMaker(exported.weights_folder(job.model) / TOKENIZER_FILE if exported else None)
    maker = CompletionMaker(
        name, texts, _CONTEXT_TOKENS, (("authorization", f"Bearer {key}"),) if key else ()
    )
    notes = notes_of(job, None) + ([] if exported else [NO_TOKENIZER])
    setup = replace(
        setup_of(job, None, f"sweep-url-{request.name}"), mix=mix, hardware=f"the server at {url}", cores=None
    )
    random, shares = np.random.default_rng(request.seed), [each.share for each in mix.classes]
    points: list[SweepPoint] = []
    error = None
    for rate_rps, callers in grid.loads(grid.rates_rps):
        progress(f"{name}: " + (f"{rate_rps:g} requests/s" if rate_rps else f"{callers} at once"))
        count = max(1, round(rate_rps * grid.duration_s)) if rate_rps else max(2000, callers or 1)
        # Each point has texts of its own, so that the server's prefix cache cannot help.
        schedule = draw_schedule(job.workload, maker.limits, count, rate_rps or 1, random, shares)
        calls, limit_s = maker.calls(schedule, random, [()] * len(shares)), 2 * grid.duration_s + _PATIENCE_S
        if callers:
            trial, run = run_callers(
                server, itertools.cycle(calls), callers, mix, grid.duration_s, limit_s, streaming=True
            )
        else:
            trial, run = run_trial(server, schedule, calls, mix, limit_s, streaming=True, stop_early=False)
        if not any(each.finished for each in run.outcomes):
            error = HeadwayError(f"{url} answered no request for '{name}': {trial.verdict}")
            break
        progress(f"{name}: {trial.verdict}; {trial.met} of {trial.requests} requests met the targets")
        points.append(SweepPoint({}, rate_rps, callers, trial))
    if error and not points:
        raise error
    traffic = replace(
        setup.traffic,
        description=job.workload.description,
        generates=True,
        prompt_tokens=float(schedule.prompt_tokens.mean()),
        output_tokens=float(schedule.output_tokens.mean()),
    )
    return SweepResult(
        replace(setup, traffic=traffic), time.monotonic() - started_at, points, {}, notes, error=error
    )
