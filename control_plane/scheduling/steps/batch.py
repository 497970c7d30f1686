"""The one routine that fills a step. Policies offer it requests, and it takes what fits.

Its rules:
- A step never exceeds its token budget, its cap on requests, its number of prompt chunks, or the KV cache.
- A time limit cuts what joins a step, but never leaves it empty.
- A request that does not fit waits, and holds back those offered after it, so that it cannot starve.
"""

import math
from collections.abc import Callable, Iterable
from typing import Protocol

from control_plane.scheduling.steps.pool import KvLedger, Pool
from control_plane.scheduling.steps.step import Request, Step, StepLimits
from control_plane.scheduling.steps.timer import StepTimer

# A promoted prompt goes in small chunks, so that the urgent requests beside it keep their TPOT.
_PROMOTED_CHUNK_TOKENS = 16


class Memory(Protocol):
    ledger: KvLedger

    def admit(self, request: Request, step: Step) -> bool:
        """Gives a waiting request a slot and its KV, if it can have them."""

    def make_room(self, decodes: list[Request], step: Step) -> list[Request]:
        """Evicts until each of these can grow by a token, and returns those that are left."""


class Batch:
    def __init__(self, limits: StepLimits, token_budget: int, memory: Memory, timer: StepTimer) -> None:
        self.timer, self.ledger, self._memory = timer, memory.ledger, memory
        self._limits, self.token_budget = limits, token_budget
        self.cap = self.max_requests = limits.max_running
        self.begin()

    def begin(self) -> Step:
        self.step = Step()
        self.tokens_left = self.token_budget
        return self.step

    def turn_to(self, pool: Pool, limit_s: float) -> None:
        """`limit_s` is the longest step that more urgent classes can spare."""
        self._pool, self._outer_limit_s = pool, limit_s
        # A policy may lower these two.
        self.limit_s = math.inf
        self.max_running = self.cap

    @property
    def is_full(self) -> bool:
        return not self.tokens_left or (bool(self.step) and self.predicted_s() >= self._outer_limit_s)

    def predicted_s(self) -> float:
        return self.timer.predict_s(self.step.shape)

    def decodes(self, requests: list[Request]) -> None:
        step = self.step
        if step.evicted:
            requests = [request for request in requests if request.reserved]
        if not (requests := requests[: min(self.tokens_left, self._requests_left())]):
            return
        if (limit_s := self._limit_for(requests[0])) < math.inf:
            fitting = self.timer.decodes_within(requests, step.shape, limit_s)
            requests = requests[: fitting if step else max(fitting, 1)]
        requests = self._memory.make_room(requests, step)
        step.decodes += requests
        step.decode_context += sum([request.computed for request in requests])
        self.tokens_left -= len(requests)

    def prompts(
        self,
        requests: Iterable[Request],
        due_in_s: Callable[[Request], float] | None = None,
        *,
        whole: bool = False,
    ) -> int:
        """Begun or waiting ones, from a list of the policy's own. Returns how many it took.

        A token comes only when its step ends. So once a prompt is in, others join only until it is due.
        """
        step, pool = self.step, self._pool
        taken, admitting = 0, True
        for request in requests:
            if not (
                self.tokens_left and self._requests_left() and len(step.chunks) < self._limits.max_chunks
            ):
                break
            waits = not request.reserved
            if waits and not (admitting and len(pool.decoding) + len(pool.prefilling) < self.max_running):
                continue
            if (whole and request.uncomputed > self.tokens_left) or not (tokens := self._chunk(request)):
                break
            if waits:
                expected = request.computed
                if not (admitting := self._memory.admit(request, step)):
                    continue
                # The prefix cache may hold more or less of it than when it arrived.
                if request.computed != expected:
                    tokens = max(1, self._chunk(request))
            step.chunks.append((request, tokens))
            step.prompt_tokens += tokens
            step.chunk_attention += tokens * (request.computed + tokens)
            self.tokens_left -= tokens
            taken += 1
            if due_in_s:
                self.limit_s = min(self.limit_s, due_in_s(request))
        return taken

    def next_prompts(self) -> list[Request]:
        """Those that are begun, then as many waiting ones as one step could admit."""
        return self._pool.prefilling + self._pool.waiting[: self._limits.max_chunks]

    def _requests_left(self) -> int:
        return self.max_requests - len(self.step.decodes) - len(self.step.chunks)

    def _chunk(self, request: Request) -> int:
        tokens = min(request.uncomputed, self.tokens_left)
        if request.promoted_until:
            tokens = min(tokens, _PROMOTED_CHUNK_TOKENS)
        if (limit_s := self._limit_for(request)) < math.inf:
            fitting = self.timer.tokens_within(request, tokens, self.step.shape, limit_s)
            tokens = fitting if self.step else max(fitting, 1)
        return tokens

    def _limit_for(self, request: Request) -> float:
        limit_s = min(self.limit_s, self._outer_limit_s)
        if self._limits.preemption and request.urgency.max_step_s < limit_s:
            # The weights must be read whatever the limit, so with nothing urgent running, a step is
            # never cut to little but that.
            return min(limit_s, max(request.urgency.max_step_s, 2 * self.timer.empty_s))
        return limit_s
