"""The step scheduler of an LLM. It plans a step by its policy, and is told when the step is done.

Its rules:
- A request runs only with a slot, and with KV for its prompt. KV then grows a token at a time, unless the
  policy reserves it for the longest answer.
- When the cache is full, the least urgent request is evicted, and computed again later.

And with preemption, where each class has its own pool and its own copy of the policy:
- Classes fill the step in order of priority. A lower one gets only the time that those above can spare.
- An urgent request that does not fit evicts less urgent ones.
- A class that is kept waiting earns a share, and spends it by having a request promoted for a while.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from control_plane.scheduling.shares import earned
from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.pool import KvLedger, Pool, held_tokens
from control_plane.scheduling.steps.step import Request, Step, StepLimits
from control_plane.scheduling.steps.timer import StepTimer, spare_step_s

# max_tokens may be far above what an answer takes, so a promotion is paid for in advance only this far.
_PREPAID_OUTPUT_TOKENS = 64
# Each running request has this much room to grow before another is admitted, or it would soon be evicted.
_GROWTH_TOKENS = 16
_MAX_IDLE_POLICIES = 64
_PROMOTED_RANK = (-math.inf,)


@dataclass(slots=True)
class _Level:
    priority: int
    policy: Policy
    pool: Pool = field(default_factory=Pool)
    credit_tokens: float = 0.0


class StepScheduler:
    def __init__(
        self, limits: StepLimits, policy: type[Policy], reuse: Callable[[Request], int] = lambda _: 0
    ) -> None:
        """`reuse` is called as a request is admitted, and says how many of its tokens need no computing."""
        self.limits = limits
        self.ledger = KvLedger(limits.kv_tokens)
        self.timer = StepTimer()
        self._policy, self._reuse = policy, reuse
        self._grows = not policy.reserves_answers
        self._batch = Batch(limits, policy.token_budget(limits), self, self.timer)
        self._levels: dict[int, _Level] = {}  # those with requests, most urgent first
        self._policies: dict[int, Policy] = {}  # what each has learnt outlasts its level
        self._promoted: dict[Request, None] = {}  # an ordered set
        self._numbers = itertools.count()
        self._short_of_kv = False

    @property
    def idle(self) -> bool:
        return not self._levels

    @property
    def running(self) -> list[Request]:
        """Those that hold a slot, whether or not they are paused."""
        return [request for level in self._levels.values() for request in level.pool.running]

    @property
    def waiting(self) -> Iterator[Request]:
        return itertools.chain.from_iterable(level.pool.waiting for level in self._levels.values())

    @property
    def waiting_count(self) -> int:
        return sum(len(level.pool.waiting) for level in self._levels.values())

    @property
    def token_budget(self) -> int:
        return self._batch.token_budget

    def adjust(self, step_tokens: int | None, max_running: int | None) -> None:
        """None is as configured. A lower cap holds new requests back, and lets those that run finish."""
        limits, batch = self.limits, self._batch
        batch.cap = min(max_running or limits.max_running, limits.slots)
        running = min(batch.max_requests, self.ledger.owners)
        batch.max_requests = max(limits.max_running, batch.cap, running)
        batch.token_budget = self._policy.token_budget(
            replace(limits, step_tokens=step_tokens or limits.step_tokens, max_running=batch.max_requests)
        )

    def add(self, request: Request) -> None:
        assert request.max_total_tokens <= min(self.limits.kv_tokens, self.limits.context_tokens), (
            "it cannot end"
        )
        request.number = next(self._numbers)
        level = self._own_level(request)
        level.pool.enqueue(request, level.policy.rank(request))
        level.policy.arrived(request)

    def remove(self, request: Request) -> None:
        """For a request that has finished, failed or been cancelled."""
        self._levels[request.level].policy.ended(request)
        self._leave_level(request)
        self.ledger.release(request)
        self._promoted.pop(request, None)

    def plan(self, now: float) -> Step:
        if self._promoted:
            self._end_promotions()
        if len(self._levels) > 1:
            self._promote_starved()
        step = self._batch.begin()
        self._fill(now)
        # All that the policy chose may have been evicted, which has made room for the others.
        while self._short_of_kv and not step:
            self._fill(now)
        return step

    def repeats(self, step: Step) -> int:
        """How many times in a row this step would be planned, if no request came."""
        if step.chunks or len(step.decodes) != self.ledger.owners:
            return 1
        if not all(level.policy.is_steady(level.pool) for level in self._levels.values()):
            return 1
        times = min([request.max_output_tokens - request.generated for request in step.decodes])
        return min(times, self.ledger.free_tokens // len(step.decodes)) if self._grows else times

    def complete(self, step: Step, now: float, seconds: float, times: int = 1) -> list[Request]:
        """Returns the requests that gained a token: the decodes, then the prompts that ended."""
        if len(self._levels) > 1:
            self._settle_shares(step, times)
        advanced = step.decodes.copy()
        if self._grows:
            self.ledger.grow(times * len(advanced))
        for request in advanced:
            request.computed += times
            request.generated += times
            request.last_token_at = now
        for request, tokens in step.chunks:
            request.computed += tokens
            if request.uncomputed == 0:
                advanced.append(request)
                request.generated += 1
                request.last_token_at = now
                if request.generated == 1:
                    request.first_token_at = now
                pool = self._levels[request.level].pool
                pool.prefilling.remove(request)
                pool.decoding.append(request)
        for level in self._levels.values():
            level.policy.stepped(step, seconds / times)
        return advanced

    def admit(self, request: Request, step: Step) -> bool:
        levels = self._levels.values()
        # A less urgent request must not take the room that a more urgent one is waiting for.
        if self._short_of_kv or any(level.pool.waiting for level in levels if level.priority < request.level):
            return False
        tokens = request.prompt_tokens + request.generated if self._grows else request.max_total_tokens
        if not self._fits(tokens, step, []):
            lower = [
                other for level in levels if level.priority > request.level for other in level.pool.running
            ]
            if not (lower and self._fits(tokens, step, lower)):
                return False
            lower.sort(key=eviction_order)
            while not self._fits(tokens, step, []):
                self._evict(lower.pop(), step)
        pool = self._levels[request.level].pool
        pool.remove(request)
        pool.prefilling.append(request)
        self.ledger.reserve(request, tokens)
        request.computed = self._reuse(request)
        return True

    def make_room(self, decodes: list[Request], step: Step) -> list[Request]:
        if not self._grows or len(step.decodes) + len(decodes) <= self.ledger.free_tokens:
            return decodes
        planned = set(step.requests)
        victims = [
            other for other in self.running if other.level >= decodes[0].level and other not in planned
        ]
        victims.sort(key=eviction_order)
        while len(step.decodes) + len(decodes) > self.ledger.free_tokens:
            self._evict(victim := victims.pop(), step)
            self._short_of_kv = True
            if victim in decodes:
                decodes.remove(victim)
        return decodes

    def _fill(self, now: float) -> None:
        self._short_of_kv, limit_s, above = False, math.inf, None
        for level in self._levels.values():
            if above:
                limit_s = min(limit_s, spare_step_s(above.running, now))
            self._batch.turn_to(above := level.pool, limit_s)
            level.policy.fill(self._batch, level.pool, now)

    def _fits(self, tokens: int, step: Step, without: list[Request]) -> bool:
        others = self.ledger.owners - len(without)
        growth = max(len(step.decodes), _GROWTH_TOKENS * others) if self._grows else 0
        return others < self.limits.slots and tokens + growth <= self.ledger.free_tokens + sum(
            map(held_tokens, without)
        )

    def _evict(self, request: Request, step: Step) -> None:
        level = self._levels[request.level]
        level.pool.remove(request)
        self.ledger.release(request)
        request.computed, request.evictions = 0, request.evictions + 1
        level.pool.enqueue(request, _PROMOTED_RANK if request.promoted_until else level.policy.rank(request))
        step.evicted.append(request)

    def _own_level(self, request: Request) -> _Level:
        request.level = priority = request.urgency.priority if self.limits.preemption else 1
        if priority not in self._levels:
            if len(self._policies) > len(self._levels) + _MAX_IDLE_POLICIES:
                self._policies.clear()
            if priority not in self._policies:
                self._policies[priority] = self._policy(self.limits)
            level = _Level(priority, self._policies[priority])
            self._levels = dict(sorted({**self._levels, priority: level}.items()))
        return self._levels[priority]

    def _leave_level(self, request: Request) -> None:
        pool = self._levels[request.level].pool
        pool.remove(request)
        if not pool:
            del self._levels[request.level]

    def _settle_shares(self, step: Step, times: int) -> None:
        served: Counter[int] = Counter()
        for request, tokens in [*zip(step.decodes, itertools.repeat(times)), *step.chunks]:
            served[request.urgency.priority] += tokens
        urgent = 0
        for priority, level in self._levels.items():
            level.credit_tokens = max(0.0, level.credit_tokens + earned(urgent) - served[priority])
            urgent += served[priority]

    def _end_promotions(self) -> None:
        for request in [other for other in self._promoted if other.generated >= other.promoted_until]:
            del self._promoted[request]
            request.promoted_until = 0
            self._leave_level(request)
            self._own_level(request).pool.decoding.insert(0, request)

    def _promote_starved(self) -> None:
        top, *lower = self._levels.values()
        for level in lower:
            pool = level.pool
            request = (pool.decoding or pool.prefilling or pool.waiting)[0]
            output_tokens = min(request.max_output_tokens - request.generated, _PREPAID_OUTPUT_TOKENS)
            if level.credit_tokens < request.uncomputed + output_tokens:
                continue
            level.credit_tokens = 0.0
            was_decoding = bool(pool.decoding)
            self._leave_level(request)
            request.level, request.promoted_until = top.priority, request.generated + output_tokens
            self._promoted[request] = None
            if request.reserved:
                (top.pool.decoding if was_decoding else top.pool.prefilling).append(request)
            else:
                top.pool.enqueue(request, _PROMOTED_RANK)


def eviction_order(request: Request) -> tuple[int, int, bool, int]:
    return request.level, request.urgency.priority, request.missed, request.number
