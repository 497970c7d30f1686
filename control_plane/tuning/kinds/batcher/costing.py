"""Fits the cost of a batch to Triton's own statistics: first under a rising load, and then of every trial."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

from control_plane.load.driver import Ramp, Run
from control_plane.triton.metrics import Activity
from control_plane.tuning.budget import Budget
from control_plane.tuning.kinds.batcher.performance import Measured
from control_plane.tuning.kinds.batcher.settings import BatchSettings
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.simulation.costs import BatchCost, Curve, fit_batches

_MAX_CALLERS = 2048
_STREAM_CALLERS = (4, 16, 64, 256)
_FLAT_GAIN = 1.05
_MAX_CLIFF_PROBES = 6
# A load that leaves most instances idle shows little of their contention, so it is at most doubled.
_MIN_BUSY_SHARE = 0.5
# A size in requests, its mean seconds, and how often it was seen.
Sample = tuple[float, float, float]


def measure_costs(
    live_model: LiveModel[BatchSettings],
    settings: BatchSettings,
    seconds: float,
    budget: Budget,
    earlier: Sequence[Measured],
) -> Measured:
    """In about that many seconds. `earlier` are the costs with other layouts."""
    schedule = live_model.draw(256)
    calls = itertools.cycle(live_model.probe_calls(schedule))
    measured = Measured(settings.layouts, [], 0.0, samples=[[] for _ in settings.stages])
    mean_size = float(schedule.prompt_tokens.mean())
    instances = max(layout.instances for layout in settings.layouts)
    add = partial(_refit, measured, settings=settings, mean_size=mean_size)
    read = watch_activity(live_model, settings)
    alone = live_model.probe(calls, 1, budget, send_s=seconds / 10)
    done = read()
    if live_model.maker.streams or not all(activity.batches for activity in done):
        measured.stream_s = fmean(outcome.last_at - (outcome.first_at or 0) for outcome in alone.outcomes)
        measured.tpot_s = fmean(outcome.tpot_s for outcome in alone.outcomes)
        add(_from_outside(alone, 1, settings))
        run = alone
        for callers in _STREAM_CALLERS:
            last_rps = len(run.outcomes) / run.seconds
            run = live_model.probe(calls, callers * instances, budget, send_s=seconds / 5)
            add(_from_outside(run, callers, settings))
            is_flat = len(run.outcomes) / run.seconds < _FLAT_GAIN * last_rps
            if is_flat or _mean_wait_s(run) > min(live_model.mix.first_output_s, seconds / 2):
                break
        return measured
    inside_s = sum(activity.queue_ns + activity.compute_ns for activity in done) / 1e9 / len(alone.outcomes)
    measured.transport_s = max(0.0, _mean_wait_s(alone) - inside_s)

    # Each instance has a batch running, and one more batch gathers. A request waits for two of them.
    max_wait_s = min(2 * live_model.mix.first_output_s, seconds / 2)
    ramp = Ramp(instances + 1, min(settings.in_flight, _MAX_CALLERS), 0.4 * seconds, max_wait_s)
    # Straight to Triton first, so that the gateway's pace does not limit the sizes that are seen. But a
    # batch of merged requests can cost far less than one of as many single ones.
    first, reached = live_model.ramp(calls, ramp, budget, bare=not live_model.merges)
    add(_from_statistics(len(alone.outcomes) + len(first.outcomes), read()))
    read = watch_activity(live_model, settings)
    through, _ = live_model.ramp(calls, ramp._replace(max_callers=reached, send_s=0.5 * seconds), budget)
    add(_from_statistics(len(through.outcomes), read()))
    loaded_s = alone.seconds + first.seconds + through.seconds

    for _ in range(_MAX_CLIFF_PROBES):
        if not (size := _size_inside_a_cliff(measured)):
            break
        read = watch_activity(live_model, settings)
        # The first requests take the idle instances, and the rest make one batch.
        burst = live_model.probe(calls, instances + size, budget, send_s=0)
        add(_from_statistics(len(burst.outcomes), read()))
        loaded_s += burst.seconds
    measured.samples = samples_with_all_busy(measured, earlier, loaded_s)
    add([[] for _ in settings.stages])
    return measured


def samples_with_all_busy(
    measured: Measured, earlier: Sequence[Measured], loaded_s: float
) -> list[list[Sample]]:
    """Instances that share a device slow one another, and a batch that ran beside idle ones hides that.

    So the costs are those of fewer instances, times the slowdown carried on to where all are busy.
    """
    found = []
    for index, (layout, samples) in enumerate(zip(measured.layouts, measured.samples, strict=True)):
        fewer = [
            (own.instances, other.stages[index].rows)
            for other in earlier
            if (own := other.layouts[index]).threads == layout.threads and own.instances < layout.instances
        ]
        if fewer:
            instances, curve = min(fewer, key=lambda pair: pair[0])
            slowdown = _slowdown(samples, curve)
            busy_share = (_busy_s(samples) / loaded_s - instances) / (layout.instances - instances)
            slowdown = max(slowdown, 1 + (slowdown - 1) / max(busy_share, _MIN_BUSY_SHARE))
            samples = [(size, slowdown * float(curve.at(size)), count) for size, _, count in samples]
        found.append(samples)
    return found


def comparable_capacity_rps(measured: Measured, first: Measured) -> float:
    """The first layout's capacity, scaled by how long it would have taken over this one's batches.

    All of them count, since on a shared device the quickest are those that happened to run alone.
    """
    rates_rps = []
    stages = zip(measured.layouts, measured.samples, first.stages, first.samples, strict=True)
    for layout, samples, cost, first_samples in stages:
        peak_rps = max(size / float(cost.rows.at(size)) for size, _, _ in first_samples)
        rates_rps.append(layout.instances * peak_rps / _slowdown(samples, cost.rows))
    return min(rates_rps)


def watch_activity(
    live_model: LiveModel[BatchSettings], settings: BatchSettings
) -> Callable[[], list[Activity]]:
    """Gives what each stage has done since."""
    triton = live_model.live.triton
    before = {stage.model: Activity.read(triton, stage.model) for stage in settings.stages}
    return lambda: [Activity.read(triton, model) - earlier for model, earlier in before.items()]


def learn_costs(measured: Measured, settings: BatchSettings, requests: int, done: list[Activity]) -> None:
    """A trial refines the shape of the costs. How fast the machine ran is left to the calibration.

    `requests` are the clients' that were answered, since Triton counts a merged call as one.
    """
    if not (measured.samples and requests and all(activity.batches for activity in done)):
        return
    samples = _from_statistics(requests, done)
    for own, cost in zip(samples, measured.stages, strict=True):
        slowdown = _slowdown(own, cost.rows)
        own[:] = [(size, seconds / slowdown, count) for size, seconds, count in own]
    _refit(measured, samples, settings, measured.stages[0].mean_size)


def _busy_s(samples: list[Sample]) -> float:
    return sum(seconds * count for _, seconds, count in samples)


def _slowdown(samples: list[Sample], curve: Curve) -> float:
    """How long these batches took, over what the curve expects of them."""
    return _busy_s(samples) / sum(float(curve.at(size)) * count for size, _, count in samples)


def _refit(
    measured: Measured, samples: list[list[Sample]], settings: BatchSettings, mean_size: float
) -> None:
    measured.samples = [_merged([*old, *new]) for old, new in zip(measured.samples, samples, strict=True)]
    largest = [cost.rows.knots[-1] for cost in measured.stages] or [stage.rows for stage in settings.stages]
    measured.stages = [
        BatchCost(fit_batches(own, rows), mean_size)
        for own, rows in zip(measured.samples, largest, strict=True)
    ]


def _merged(samples: list[Sample]) -> list[Sample]:
    merged = []
    for size, group in itertools.groupby(sorted(samples), key=lambda sample: sample[0]):
        _, seconds, counts = zip(*group, strict=True)
        merged.append((size, fmean(seconds, counts), sum(counts)))
    return merged


def _size_inside_a_cliff(measured: Measured) -> int | None:
    for samples, cost in zip(measured.samples, measured.stages, strict=True):
        for below in cost.rows.cliffs:
            above = min(size for size, _, _ in samples if size > below)
            if above - below >= 2:
                return math.ceil((below + above) / 2)
    return None


def _from_statistics(requests: int, done: list[Activity]) -> list[list[Sample]]:
    samples: list[list[Sample]] = []
    for activity in done:
        # A member may get several rows for each request.
        rows = max(1, round(sum(size * count for size, count in activity.batches.items()) / requests))
        seconds = {size: activity.busy_ns[size] / 1e9 / count for size, count in activity.batches.items()}
        samples.append([(size / rows, max(seconds[size], 1e-6), activity.batches[size]) for size in seconds])
    return samples


def _from_outside(run: Run, callers: int, settings: BatchSettings) -> list[list[Sample]]:
    """For a model whose statistics say nothing: so many requests to an instance take this long."""
    count = len(run.outcomes) / callers
    return [[(callers, 1e-6 if index else _mean_wait_s(run), count)] for index in range(len(settings.stages))]


def _mean_wait_s(run: Run) -> float:
    return fmean(outcome.last_at - outcome.scheduled_at for outcome in run.outcomes)
