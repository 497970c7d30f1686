"""Fits the cost of a batch to Triton's own statistics, under closed-loop load like the workload's."""

import itertools
from statistics import fmean

import numpy as np

from control_plane.load.driver import Run
from control_plane.triton.activity import Activity
from control_plane.tuning.budget import Budget
from control_plane.tuning.kinds.batcher.performance import Measured
from control_plane.tuning.kinds.batcher.settings import BatchSettings
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.simulation.costs import BatchCost, fit_curve

# Callers to an instance. Each number leaves batches of other sizes behind.
_CALLERS = (1, 4, 16, 64, 256)
_MAX_CALLERS = 512
_FLAT_GAIN = 1.05
_LONGEST_WAIT_S = 3.0
# A size in requests, its seconds, and how often it was seen.
Sample = tuple[float, float, float]


def measure_costs(
    live_model: LiveModel[BatchSettings], settings: BatchSettings, probe_s: float, budget: Budget
) -> tuple[Measured, float]:
    """Also returns the highest throughput seen."""
    schedule = live_model.draw(256)
    calls = itertools.cycle(live_model.probe_calls(schedule))
    instances = max(layout.instances for layout in settings.layouts)
    most_callers = _MAX_CALLERS if live_model.maker.streams else min(settings.in_flight, _MAX_CALLERS)
    samples: list[list[Sample]] = [[] for _ in settings.stages]
    measured, best_rps, wait_s = Measured(settings.layouts, [], 0.0), 0.0, 0.0
    for level, callers in enumerate(sorted({min(each * instances, most_callers) for each in _CALLERS})):
        before = [Activity.read(live_model.live.triton, stage.model) for stage in settings.stages]
        # Several rounds of answers, so that the start and the end count for little.
        run = live_model.probe(
            calls, callers, budget, min(max(probe_s, 6 * wait_s), 2.5 * probe_s) / (1 if level else 2)
        )
        done = [
            Activity.read(live_model.live.triton, stage.model) - earlier
            for stage, earlier in zip(settings.stages, before, strict=True)
        ]
        wait_s = fmean(each.last_at - each.scheduled_at for each in run.outcomes)
        if live_model.maker.streams or not all(each.batches for each in done):
            _from_outside(run, callers / instances, wait_s, samples, measured if not level else None)
        else:
            if not level:
                inside_s = sum(each.queue_ns + each.compute_ns for each in done) / 1e9 / len(run.outcomes)
                measured.transport_s = max(0.0, wait_s - inside_s)
            _from_statistics(run, done, settings, samples, saturated=bool(level))
        rate_rps = len(run.outcomes) / run.seconds
        flat = level > 1 and rate_rps < _FLAT_GAIN * best_rps
        best_rps = max(best_rps, rate_rps)
        if level and (flat or wait_s > min(live_model.mix.first_output_s, _LONGEST_WAIT_S * probe_s)):
            break
    for own in samples:
        sizes, seconds, counts = np.array(own).T
        curve, _ = fit_curve(sizes, seconds, counts * sizes)
        measured.stages.append(BatchCost(curve, float(schedule.prompt_tokens.mean())))
    return measured, best_rps


def _from_statistics(
    run: Run, done: list[Activity], settings: BatchSettings, samples: list[list[Sample]], *, saturated: bool
) -> None:
    capacities_s = [run.seconds * layout.instances for layout in settings.layouts]
    loads = [each.busy_s / capacity_s for each, capacity_s in zip(done, capacities_s, strict=True)]
    for each, capacity_s, load, own in zip(done, capacities_s, loads, samples, strict=True):
        # While requests wait, the busiest stage's idle time is the cost of getting from batch to batch.
        is_bottleneck = saturated and load == max(loads)
        between_s = max(0.0, capacity_s - each.busy_s) / each.batches.total() if is_bottleneck else 0.0
        rows_a_request = sum(size * count for size, count in each.batches.items()) / len(run.outcomes)
        own += [
            (size / rows_a_request, max(each.busy_ns[size] / 1e9 / count + between_s, 1e-6), count)
            for size, count in each.batches.items()
        ]


def _from_outside(
    run: Run, callers: float, wait_s: float, samples: list[list[Sample]], idle: Measured | None
) -> None:
    """For a model whose statistics say nothing: so many requests at once take this long."""
    for index, own in enumerate(samples):
        own.append((callers, 1e-6 if index else wait_s, len(run.outcomes) / callers))
    if idle:
        idle.stream_s = fmean(each.last_at - (each.first_at or 0) for each in run.outcomes)
        idle.tpot_s = fmean(each.tpot_s for each in run.outcomes)
