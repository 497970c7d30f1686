"""Plays a schedule through the engine's own step scheduler, against a cost model, in simulated time."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from control_plane.load.schedule import LengthLimits, Schedule
from control_plane.load.statistics import Timings
from control_plane.model_contract.parameters import BLOCK_TOKENS
from control_plane.scheduling.sla import is_met, slo_ratio, time_per_token_s
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import Request, StepLimits, Urgency
from control_plane.tuning.simulation.costs import Speed, StepCost

# The engine's timer learns from every step. The first so many, and then a sample, teach it as much.
_FIRST_TIMED_STEPS = 48
_TIMED_ONE_IN = 13
_STEADY = Speed()


class SimulatedEngine:
    def __init__(
        self,
        limits: StepLimits,
        policy: type[Policy],
        cost: StepCost,
        speed: Speed = _STEADY,
        reuse: Callable[[Request], int] = lambda _: 0,
    ) -> None:
        self.scheduler = StepScheduler(limits, policy, reuse)
        # It may run ahead of its caller, by the rest of a step.
        self.now = 0.0
        self.steps = self.full_steps = 0
        self._cost, self._jitter, self._speed = cost, itertools.cycle(cost.jitter), speed
        self._lengths: dict[Request, int] = {}

    def add(self, request: Request, output_tokens: int = 0) -> None:
        """It ends after `output_tokens`, which the scheduler is not told, or else at its max_tokens."""
        self.now = max(self.now, request.arrived_at)
        self._lengths[request] = output_tokens or request.max_output_tokens
        self.scheduler.add(request)

    def run_until(self, until: float) -> list[Request]:
        """Runs every step that begins before then, and returns the requests that ended."""
        ended: list[Request] = []
        while self.now < until and not self.scheduler.idle:
            ended += self.step(until)[1]
        return ended

    def step(self, until: float) -> tuple[list[Request], list[Request]]:
        """With its repeats that begin before `until`. Returns those that began to answer, and ended."""
        scheduler, cost, jitter, lengths = self.scheduler, self._cost, self._jitter, self._lengths
        step = scheduler.plan(began_at := self.now)
        decodes, prompt_tokens, context, attention = shape = step.shape
        if not (decodes or prompt_tokens):
            self.now = min(step.retry_at, until)
            return [], []
        budget, slowdown = scheduler.token_budget, self._speed.slowdown_at(began_at)
        usual_s = slowdown * (
            cost.tokens.table(budget)[decodes + prompt_tokens]
            + decodes * cost.decode_s
            + context * cost.decode_context_s
            + attention * cost.chunk_attention_s
        )
        now, times = began_at + next(jitter) * usual_s, 1
        self.steps += 1
        self.full_steps += decodes + prompt_tokens == budget
        if self.steps < _FIRST_TIMED_STEPS or self.steps % _TIMED_ONE_IN == 0:
            scheduler.timer.observe(shape, now - began_at)
        # Most steps are the one before again, with a token more for each decode to read.
        if now < until and (repeats := scheduler.repeats(step)) > 1:
            repeats = min(repeats, *(lengths[request] - request.generated for request in step.decodes))
            while times < repeats and now < until:
                usual_s += slowdown * decodes * cost.decode_context_s
                now, times = now + next(jitter) * usual_s, times + 1
        advanced = scheduler.complete(step, now, now - began_at, times)
        ended = [request for request in advanced if request.generated == lengths[request]]
        for request in ended:
            scheduler.remove(request)
            del lengths[request]
        self.now = now
        return [request for request in advanced[decodes:] if request.generated == 1], ended

    def times_s(self, request: Request) -> tuple[float, float]:
        """The TTFT and TPOT of one that has ended."""
        return (
            request.first_token_at - request.arrived_at + self._cost.transport_s,
            time_per_token_s(request.last_token_at - request.first_token_at, request.generated),
        )


class SimulatedLlm:
    """An engine behind the gateway, with a prefix cache of this many tokens."""

    def __init__(
        self,
        schedule: Schedule,
        max_tokens: NDArray[np.int64],
        urgencies: Sequence[Urgency],
        limits: StepLimits,
        policy: type[Policy],
        cost: StepCost,
        speed: Speed,
        cache_tokens: int,
    ) -> None:
        self._engine = SimulatedEngine(limits, policy, cost, speed, self._reused_tokens)
        self._schedule, self._urgencies, self._transport_s = schedule, urgencies, cost.transport_s
        columns = schedule.prompt_tokens, max_tokens, schedule.output_tokens, schedule.classes, schedule.at_s
        self._rows = list(zip(*(column.tolist() for column in columns), strict=True))
        self._indices: dict[Request, int] = {}
        self._answers: list[tuple[float, list[int], list[int]]] = []
        self._cached: OrderedDict[int, int] = OrderedDict()  # tokens by block, least recently used first
        self._cache_room = cache_tokens
        # By a closed loop, so that a request arrives when it is added, whatever its schedule says.
        self.is_fed = False

    def add(self, index: int, now: float) -> None:
        prompt_tokens, max_tokens, output_tokens, class_index, at = self._rows[index]
        request = Request(prompt_tokens, max_tokens, self._urgencies[class_index], now if self.is_fed else at)
        self._indices[request] = index
        request.computed = self._reused_tokens(request)
        self._engine.now = max(self._engine.now, now)
        self._engine.add(request, output_tokens)

    def next_answers_at(self, until: float) -> float:
        engine, answers = self._engine, self._answers
        while engine.now < (min(until, answers[0][0]) if answers else until) and not engine.scheduler.idle:
            started, ended = engine.step(min(until, answers[0][0]) if answers else until)
            if started or ended:
                first = [self._indices[request] for request in started]
                answers.append((engine.now + self._transport_s, first, list(map(self._indices.pop, ended))))
                for index in first if self._schedule.prefixes else ():
                    self._cache(index)
        return answers[0][0] if answers else math.inf

    def take_answers(self) -> tuple[Sequence[int], Sequence[int]]:
        return self._answers.pop(0)[1:]

    def _reused_tokens(self, request: Request) -> int:
        prefix = self._schedule.prefix(self._indices[request])
        known = sum(tokens for _, tokens in itertools.takewhile(lambda pair: pair[0] in self._cached, prefix))
        # A prompt's last token is always computed, since the first of the answer comes from it.
        return min(known, request.prompt_tokens - 1) // BLOCK_TOKENS * BLOCK_TOKENS

    def _cache(self, index: int) -> None:
        """The rest of a request takes room too, though nothing will find it."""
        prefix, (prompt_tokens, _, output_tokens, _, _) = self._schedule.prefix(index), self._rows[index]
        rest = prompt_tokens + output_tokens - sum(tokens for _, tokens in prefix)
        for block, tokens in (((1 << 64) + index, rest), *reversed(prefix)):
            self._cache_room += self._cached.pop(block, 0) - tokens
            self._cached[block] = tokens
        while self._cache_room < 0:
            self._cache_room += self._cached.popitem(last=False)[1]


def llm_capacity_rps(server: SimulatedLlm, count: int, in_flight: int) -> float:
    """Between the first answer and the last request's start, so that filling and draining do not count."""
    server.is_fed, sent, ends = True, min(in_flight, count // 2), []
    for index in range(sent):
        server.add(index, 0.0)
    while sent < count:
        now = server.next_answers_at(math.inf)
        for _ in server.take_answers()[1][: count - sent]:
            server.add(sent, now)
            ends.append(now)
            sent += 1
    # The first to end are the shortest, and had a head start.
    first = len(ends) // 4
    return (len(ends) - 1 - first) / (ends[-1] - ends[first]) if ends[-1] > ends[first] else count / ends[-1]


def simulate_steps(
    schedule: Schedule,
    limits: StepLimits,
    policy: type[Policy],
    cost: StepCost,
    urgencies: Sequence[Urgency] = (Urgency(),),
    allowed_misses: Sequence[int] = (),
) -> Timings:
    """Of the engine alone. The last two are by class; past its misses, the run is cut short.

    As in service, the policy is not told how long an answer will be.
    """
    max_tokens = schedule.max_tokens(LengthLimits(limits.context_tokens, generates=True)).tolist()
    engine, count, arrivals = SimulatedEngine(limits, policy, cost), len(schedule), schedule.at_s.tolist()
    prompts, outputs, classes = (
        column.tolist() for column in (schedule.prompt_tokens, schedule.output_tokens, schedule.classes)
    )
    ttfts_s, tpots_s = [math.inf] * count, [math.inf] * count
    misses_left = list(allowed_misses) or [count] * len(urgencies)
    for index, until in enumerate([*arrivals[1:], math.inf][:count]):
        engine.add(
            Request(prompts[index], max_tokens[index], urgencies[classes[index]], arrivals[index]),
            outputs[index],
        )
        for request in engine.run_until(until) if engine.now < until else ():
            ttft_s, tpot_s = ttfts_s[request.number], tpots_s[request.number] = engine.times_s(request)
            if not is_met(slo_ratio(ttft_s, tpot_s, request.urgency.ttft_s, request.urgency.tpot_s)):
                misses_left[classes[request.number]] -= 1
        if min(misses_left) < 0:
            break
    return Timings(schedule.at_s, np.array(ttfts_s), np.array(tpots_s), schedule.classes)
