"""Plays a schedule through the gateway's own queue, in front of a simulated server.

The queue is part of the answer: by refusing the few requests that would miss, it saves those behind them.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.admission.bulk import BulkGuard
from control_plane.scheduling.admission.queue import AdmissionQueue, Capacity, QueueLimits
from control_plane.scheduling.admission.request import QueuedRequest, Stage
from control_plane.spec.mix import Mix

_UNBOUNDED = QueueLimits(1 << 60, 1 << 60, shared=False)
# At work that is held back. The gateway looks more often, but each look breaks a run of like steps.
_LOOK_AGAIN_S = 0.05


class SimulatedServer(Protocol):
    """Requests are known by their place in the schedule."""

    def add(self, index: int, now: float) -> None: ...

    def next_answers_at(self, until: float) -> float:
        """When it next answers, given that no request comes before `until`. Infinite if not yet known."""

    def take_answers(self) -> tuple[Sequence[int], Sequence[int]]:
        """The requests that then get their first token, and those that end."""


def simulate_gateway(
    schedule: Schedule,
    mix: Mix,
    server: SimulatedServer,
    capacity: Capacity,
    request_s: float,
    work: NDArray[np.int64],
    max_tokens: NDArray[np.int64],
) -> Timings:
    """`work` and `max_tokens` are what the gateway can tell of each request's cost."""
    count, queue = len(schedule), AdmissionQueue(capacity, _UNBOUNDED)
    # The gateway reads one request at a time.
    reading_s = request_s * np.arange(count)
    arrivals = [*(np.maximum.accumulate(schedule.at_s - reading_s) + reading_s).tolist(), math.inf]
    requests = _queued_requests(schedule, mix, arrivals, work, max_tokens, capacity.streams)
    indices = {queued: index for index, queued in enumerate(requests)}
    outputs = schedule.output_tokens.tolist()
    first_at, ended_at = [math.inf] * count, [math.inf] * count
    hopeless: list[tuple[float, int]] = []
    is_guarded = (
        capacity.streams and not capacity.preempts and len(set(mix.priorities)) > 1 and max_tokens.any()
    )
    guard = BulkGuard() if is_guarded else None
    arrived, looks_at = 0, math.inf

    def admits(queued: QueuedRequest) -> bool:
        nonlocal looks_at
        slots = capacity.parallel_rows
        if not guard or guard.admits(queued, now, slots - queue.rows_in_flight, slots):
            return True
        looks_at = now + _LOOK_AGAIN_S
        return False

    while True:
        due_at, looks_at = min(arrivals[arrived], looks_at), math.inf
        if (now := min(server.next_answers_at(due_at), due_at)) == math.inf:
            break
        while hopeless and hopeless[0][0] <= now:
            if (queued := requests[heapq.heappop(hopeless)[1]]).stage is Stage.QUEUED:
                queue.end(queued, now)
        newcomer = None
        if now < due_at:
            started, ended = server.take_answers()
            for index in started:
                first_at[index] = now
                queue.first_output(requests[index], now)
                if guard:
                    guard.first_output(requests[index], now)
            for index in ended:
                ended_at[index], requests[index].produced_tokens = now, outputs[index]
                queue.end(requests[index], now, succeeded=True)
                if guard:
                    guard.ended(requests[index], now, succeeded=True)
        elif now == arrivals[arrived]:
            queue.offer(newcomer := requests[arrived])
            arrived += 1
        if queue.queued:
            for queued in queue.release(now, admits):
                if guard:
                    guard.sent(queued, now)
                server.add(indices[queued], now)
        if newcomer and newcomer.stage is Stage.QUEUED:
            heapq.heappush(hopeless, (queue.send_by(newcomer), arrived - 1))
    ends = np.array(ended_at)
    if not capacity.streams:
        # A batch's answers leave the gateway one at a time.
        order, writing_s = np.argsort(ends, kind="stable"), reading_s / 2
        ends[order] = np.maximum.accumulate(ends[order] - writing_s) + writing_s
    firsts = np.minimum(first_at, ends)
    answered = np.isfinite(ends)
    tpots_s = np.full(count, np.inf)
    tpots_s[answered] = (ends[answered] - firsts[answered]) / (schedule.output_tokens[answered] - 1).clip(1)
    return Timings(schedule.at_s, firsts - schedule.at_s, tpots_s, schedule.classes)


def never_refusing(mix: Mix) -> Mix:
    """The same classes, all of which would rather wait."""
    return Mix(tuple(replace(own, targets=replace(own.targets, attainment=None)) for own in mix.classes))


def urgent_target_s(mix: Mix, priority: int) -> float:
    """The tightest of the classes that are more urgent."""
    targets_s = (other.targets.first_output_s for other in mix.classes if other.priority < priority)
    return min(targets_s, default=math.inf)


def _queued_requests(
    schedule: Schedule,
    mix: Mix,
    arrivals: list[float],
    work: NDArray[np.int64],
    max_tokens: NDArray[np.int64],
    streams: bool,
) -> list[QueuedRequest]:
    """As the gateway makes them. Best-effort requests wait, and are never refused."""
    terms = []
    for own in mix.classes:
        limits_s = (own.targets.first_output_s, own.targets.tpot_s or math.inf)
        binding_s = limits_s if own.targets.attainment else (math.inf, math.inf)
        above = (other.targets.tpot_s or math.inf for other in mix.classes if other.priority < own.priority)
        terms.append(
            (own.priority, urgent_target_s(mix, own.priority), *binding_s, min(above, default=math.inf))
        )
    return [
        QueuedRequest(
            "",
            1,
            priority,
            at,
            prompt,
            cap,
            1,
            0,
            streams,
            urgent_s,
            first_output_s,
            tpot_s,
            (),
            urgent_tpot_s,
        )
        for at, prompt, cap, (priority, urgent_s, first_output_s, tpot_s, urgent_tpot_s) in zip(
            arrivals,
            work.tolist(),
            max_tokens.tolist(),
            map(terms.__getitem__, schedule.classes.tolist()),
            strict=False,
        )
    ]
