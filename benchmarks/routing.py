"""Many simulated LLM replicas behind each routing rule."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.policies import clipped_trace
from benchmarks.rig import Row
from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.load.statistics import Timings
from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.admission.routing import ReplicaLoad, choose_replica
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.step import Request
from control_plane.spec.mix import load_sla_mix
from control_plane.tuning.kinds.llm.performance import urgencies
from control_plane.tuning.search.bracket import bracket
from control_plane.tuning.simulation.steps import SimulatedEngine
from control_plane.tuning.storage.profiles import find_profile

Rule = Callable[[list[ReplicaLoad], QueuedRequest, int], int]
RULES: dict[str, Rule] = {
    "round robin": lambda loads, _, number: number % len(loads),
    "least requests": lambda loads, *_: min(
        range(len(loads)), key=lambda n: (loads[n].rows, loads[n].sent_at)
    ),
    "headway": lambda loads, queued, _: choose_replica(loads, queued, queued.arrived_at, generates=True),
}
_MIN_RPS, _MAX_RPS = 3.0, 9.0
_PERFORMANCE = find_profile("a100-7b", None).performance
_MIX = load_sla_mix(["chat"]).mix("chat", streaming=True)


def _simulate(rule: Rule, replicas: int, schedule: Schedule) -> Timings:
    """The rule sees what a gateway would: its own sends, first tokens and ends, each when it happens."""
    (urgency,), limits = urgencies(_MIX), _PERFORMANCE.step_limits(_PERFORMANCE.base)
    engines = [SimulatedEngine(limits, POLICIES["headway"], _PERFORMANCE.cost) for _ in range(replicas)]
    loads = [ReplicaLoad(limits.max_running) for _ in engines]
    times_s, sent = np.zeros((len(schedule), 2)), {}
    unanswered, ends = [{} for _ in engines], []

    def run_until(now: float) -> None:
        for engine, load, waiting in zip(engines, loads, unanswered, strict=True):
            if engine.now < now:
                for request in engine.run_until(now):
                    number, queued = sent.pop(request)
                    times_s[number] = engine.times_s(request)
                    heapq.heappush(ends, (request.last_token_at, number, load, queued))
            for request in [
                request for request in waiting if request.generated and request.first_token_at <= now
            ]:
                load.answered(waiting.pop(request), now)
        while ends and ends[0][0] <= now:
            _, _, load, queued = heapq.heappop(ends)
            load.remove(queued)

    columns = schedule.at_s.tolist(), schedule.prompt_tokens.tolist(), schedule.output_tokens.tolist()
    for number, (now, prompt_tokens, output_tokens) in enumerate(zip(*columns, strict=True)):
        run_until(now)
        # The gateway does not know how long an answer will be.
        queued = QueuedRequest("", 1, 1, now, prompt_tokens, 256, streams=True)
        queued.first_output_target_s, queued.tpot_target_s = urgency.ttft_s, urgency.tpot_s
        chosen, request = rule(loads, queued, number), Request(prompt_tokens, output_tokens, urgency, now)
        loads[chosen].add(queued, now)
        engines[chosen].add(request)
        sent[request], unanswered[chosen][request] = (number, queued), queued
    run_until(math.inf)
    return Timings(schedule.at_s, times_s[:, 0], times_s[:, 1], schedule.classes)


def routing() -> Iterator[Row]:
    workload = clipped_trace()
    schedule = draw_schedule(workload, _PERFORMANCE.limits, len(workload.replay), 1, np.random.default_rng(0))
    for replicas, (name, rule) in itertools.product((8, 64), RULES.items()):
        goodput_rps = _goodput_rps(rule, replicas, schedule)
        yield {"replicas": replicas, "rule": name, "goodput_rps_a_replica": goodput_rps}


def _goodput_rps(rule: Rule, replicas: int, schedule: Schedule) -> float:
    """Of one replica."""
    passing_rps, _ = bracket(
        lambda rate_rps: _simulate(rule, replicas, schedule.at_rate(rate_rps * replicas)).meets(_MIX),
        math.sqrt(_MIN_RPS * _MAX_RPS),
        lambda rate_rps, strides: math.sqrt(rate_rps * (_MAX_RPS if strides > 0 else _MIN_RPS)),
        lambda low_rps, high_rps: math.sqrt(low_rps * high_rps),
        max_runs=6,
    )
    return passing_rps or _MIN_RPS
