"""The step scheduler of an LLM. It plans a step, and is told when the step is done.

Its rules:
- A step never exceeds its token budget, its cap on requests or its number of prompt chunks.
- A request runs only with a slot, and with KV reserved for its longest answer.
- One that does not fit waits, and holds back those behind it, so that it cannot starve.
- Classes fill the step in order of priority. A lower one gets only the time that those above can spare.
- An urgent request that does not fit evicts less urgent ones, which are computed again later.
- A class that is kept waiting earns a share, and spends it by having a request promoted for a while.
"""

import math
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

from control_plane.scheduling.ledger import KvLedger
from control_plane.scheduling.policies import Policy
from control_plane.scheduling.shares import earned
from control_plane.scheduling.step_timer import StepTimer, spare_step_s
from control_plane.scheduling.steps import Request, Step, StepLimits

# max_tokens may be far above what an answer takes, so a promotion is paid for in advance only this far.
_PREPAID_OUTPUT_TOKENS = 64
# A promoted prompt goes in small chunks, so that the urgent requests beside it keep their TPOT.
_PROMOTED_CHUNK_TOKENS = 16


@dataclass(slots=True)
class _Level:
    priority: int
    running: list[Request] = field(default_factory=list)
    waiting: OrderedDict[Request, None] = field(default_factory=OrderedDict)
    credit_tokens: float = 0.0

    def wait_first(self, request: Request) -> None:
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)


class StepScheduler:
    def __init__(self, limits: StepLimits, policy: Policy) -> None:
        self.limits = limits
        self.ledger = KvLedger(limits.kv_tokens)
        self.timer = StepTimer()
        self._policy = policy
        self._levels: dict[int, _Level] = {}  # those with requests, most urgent first
        self._promoted: dict[Request, None] = {}  # an ordered set

    @property
    def idle(self) -> bool:
        return not self._levels

    @property
    def running(self) -> list[Request]:
        """Those that hold a slot, whether or not they are paused."""
        return [request for level in self._levels.values() for request in level.running]

    @property
    def waiting(self) -> Iterator[Request]:
        return chain.from_iterable(level.waiting for level in self._levels.values())

    @property
    def waiting_count(self) -> int:
        return sum(len(level.waiting) for level in self._levels.values())

    def add(self, request: Request) -> None:
        assert request.kv_tokens <= self.limits.kv_tokens, "it would wait for ever"
        self._own_level(request).waiting[request] = None

    def remove(self, request: Request) -> None:
        """For a request that has finished, failed or been cancelled."""
        self._leave_level(request)
        self.ledger.release(request)
        self._promoted.pop(request, None)

    def plan(self, now: float) -> Step:
        step = Step()
        if self._promoted:
            self._end_promotions()
        if len(self._levels) > 1:
            self._promote_the_starved()
        used_tokens, limit_s = 0, math.inf
        for level in self._levels.values():
            used_tokens = self._fill(step, level, used_tokens, limit_s)
            if len(self._levels) > 1:
                limit_s = min(limit_s, spare_step_s(level.running, now))
        return step

    def complete(self, step: Step, now: float) -> list[Request]:
        """Returns the requests that gained a token: the decodes, then the prompts that ended."""
        if len(self._levels) > 1:
            self._settle_shares(step)
        advanced = step.decodes.copy()
        for request in advanced:
            request.computed += 1
            request.generated += 1
        for request, tokens in step.chunks:
            request.computed += tokens
            if request.uncomputed == 0:
                advanced.append(request)
                request.generated += 1
                if request.generated == 1:
                    request.first_token_at = now
        return advanced

    def _fill(self, step: Step, level: _Level, used_tokens: int, limit_s: float) -> int:
        limits = self.limits
        candidates, budget = self._policy(level.running, self._admissible(level), limits)
        for request in candidates:
            if used_tokens >= budget or len(step.decodes) + len(step.chunks) >= limits.max_running:
                break
            decoding = request.decoding
            if decoding:
                tokens = 1
            else:
                tokens = (
                    min(request.uncomputed, budget - used_tokens)
                    if len(step.chunks) < limits.max_chunks
                    else 0
                )
            if tokens > _PROMOTED_CHUNK_TOKENS and request in self._promoted:
                tokens = _PROMOTED_CHUNK_TOKENS
            if tokens and (limit_s < math.inf or request.urgency.longest_step_s < math.inf):
                tokens = self._tokens_in_time(request, tokens, step, limit_s)
            if not decoding and request in level.waiting:
                if not tokens:
                    break
                self._admit(request, level, step)
            if tokens and decoding:
                step.decodes.append(request)
            elif tokens:
                step.chunks.append((request, tokens))
            used_tokens += tokens
        return used_tokens

    def _tokens_in_time(self, request: Request, tokens: int, step: Step, limit_s: float) -> int:
        # The weights must be read whatever the limit, so with nothing urgent running, a step is
        # never cut to little but that.
        own_limit_s = max(request.urgency.longest_step_s, 2 * self.timer.predict_s((0, 0, 0, 0)))
        fitting = self.timer.tokens_within(request, tokens, step.shape(), min(limit_s, own_limit_s))
        return fitting if step else max(fitting, 1)

    def _admissible(self, level: _Level) -> Iterator[Request]:
        while level.waiting and len(level.running) < self.limits.max_running:
            first = next(iter(level.waiting))
            if not self._fits(first):
                evictable = self._running_below(level)
                if not self._fits(first, len(evictable), sum(each.kv_tokens for each in evictable)):
                    return
            # A less urgent request must not take the room that a more urgent one is waiting for.
            if any(above.waiting for above in self._levels.values() if above.priority < level.priority):
                return
            yield first

    def _fits(self, request: Request, freed_slots: int = 0, freed_tokens: int = 0) -> bool:
        return self.ledger.owners - freed_slots < self.limits.slots and self.ledger.fits(
            request.kv_tokens - freed_tokens
        )

    def _running_below(self, level: _Level) -> list[Request]:
        return [request for request in self.running if request.level > level.priority]

    def _admit(self, request: Request, level: _Level, step: Step) -> None:
        while not self._fits(request):
            victim = self._running_below(level)[-1]
            self._levels[victim.level].running.pop()
            self._levels[victim.level].wait_first(victim)
            self.ledger.release(victim)
            victim.computed = 0
            step.evicted.append(victim)
        del level.waiting[request]
        level.running.append(request)
        self.ledger.reserve(request, request.kv_tokens)

    def _own_level(self, request: Request) -> _Level:
        request.level = priority = request.urgency.priority
        if priority not in self._levels:
            self._levels = dict(sorted({**self._levels, priority: _Level(priority)}.items()))
        return self._levels[priority]

    def _leave_level(self, request: Request) -> None:
        level = self._levels[request.level]
        if request in level.waiting:
            del level.waiting[request]
        else:
            level.running.remove(request)
        if not level.running and not level.waiting:
            del self._levels[request.level]

    def _settle_shares(self, step: Step) -> None:
        served = [(request.urgency.priority, 1) for request in step.decodes]
        served += [(request.urgency.priority, tokens) for request, tokens in step.chunks]
        for level in self._levels.values():
            urgent = sum(tokens for priority, tokens in served if priority < level.priority)
            own = sum(tokens for priority, tokens in served if priority == level.priority)
            level.credit_tokens = max(0.0, level.credit_tokens + earned(urgent) - own)

    def _end_promotions(self) -> None:
        for request in [each for each in self._promoted if each.generated >= each.promoted_until]:
            del self._promoted[request]
            self._leave_level(request)
            self._own_level(request).running.insert(0, request)

    def _promote_the_starved(self) -> None:
        top, *lower = self._levels.values()
        for level in lower:
            request = next(chain(level.running, level.waiting))
            output_tokens = min(request.max_output_tokens - request.generated, _PREPAID_OUTPUT_TOKENS)
            if level.credit_tokens < request.uncomputed + output_tokens:
                continue
            level.credit_tokens = 0.0
            has_slot = request not in level.waiting
            self._leave_level(request)
            request.level, request.promoted_until = top.priority, request.generated + output_tokens
            self._promoted[request] = None
            if has_slot:
                top.running.append(request)
            else:
                top.wait_first(request)
