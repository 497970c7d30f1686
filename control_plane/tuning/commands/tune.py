"""Tunes models, one after another, and writes their configs."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from control_plane.errors import BadInput, HeadwayError
from control_plane.tuning.budget import Budget, BudgetLimit
from control_plane.tuning.commands.model_tuning import ModelTuning
from control_plane.tuning.commands.together import JOINT_SHARE, measure_together
from control_plane.tuning.commands.trials import Progress
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.opening import choose_jobs, make_ready, opened
from control_plane.tuning.live.endpoint import setup_of
from control_plane.tuning.request import TuneRequest
from control_plane.tuning.result import TuneResult
from control_plane.tuning.storage.stored import journal_path, tuning_lock


def tune_models(request: TuneRequest, limit: BudgetLimit, progress: Progress) -> Iterator[TuneResult]:
    """One model's trouble is in its result, and does not cost the others theirs."""
    jobs = choose_jobs(request)
    if request.together and len(jobs) < 2:
        raise BadInput(
            f"--together needs several models, and there is only '{jobs[0].model}': repeat --model"
        )
    with ExitStack() as locks:
        for job in jobs:
            locks.enter_context(tuning_lock(job))
        make_ready(jobs, progress)
        solo = limit.times(1 - JOINT_SHARE * request.together)
        tuned = (_tune(job, solo, job.reporting(progress)) for job in jobs)
        joint = limit.times(JOINT_SHARE * len(jobs))
        finished = []
        for tuning, result in measure_together(list(tuned), joint, progress) if request.together else tuned:
            if tuning and not result.error:
                finished.append(tuning.live_model.job)
            yield tuning.written(result) if tuning and result.feasible else result
        # Only now, so that after an interruption the models that were done need no more trials.
        for job in finished:
            journal_path(job, "tune").unlink(missing_ok=True)


def _tune(job: Job, limit: BudgetLimit, progress: Progress) -> tuple[ModelTuning[Any] | None, TuneResult]:
    budget = Budget(job.model, limit)
    tuning: ModelTuning[Any] | None = None
    progress(job.request.server_words)
    result = TuneResult(setup_of(job, None, job.request.name), 0)
    try:
        with opened(job, budget, progress) as live_model:
            tuning = ModelTuning(live_model, budget, progress)
            result = tuning.run()
    except HeadwayError as error:
        result = replace(tuning.so_far() if tuning and not result.feasible else result, error=error)
    return tuning, replace(result, seconds=budget.spent_s)
