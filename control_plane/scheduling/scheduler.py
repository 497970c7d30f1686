"""The step scheduler of an LLM. It plans a step, and is told when the step is done.

Its rules:
- A step never exceeds its token budget or its number of prompt chunks.
- A request runs only with a slot, and with KV reserved for its longest answer.
- One that does not fit waits, and holds back those behind it, so that it cannot starve.
"""

from collections.abc import Iterator

from control_plane.scheduling.ledger import KvLedger
from control_plane.scheduling.policies import Policy
from control_plane.scheduling.steps import Request, Step, StepLimits


class StepScheduler:
    def __init__(self, limits: StepLimits, policy: Policy) -> None:
        self.limits = limits
        self.ledger = KvLedger(limits.kv_tokens)
        self.running: list[Request] = []
        self.waiting: dict[Request, None] = {}  # an ordered set
        self._policy = policy

    @property
    def idle(self) -> bool:
        return not self.running and not self.waiting

    def add(self, request: Request) -> None:
        assert request.kv_tokens <= self.limits.kv_tokens, "it would wait for ever"
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        """For a request that has finished, failed or been cancelled."""
        if request in self.waiting:
            del self.waiting[request]
        else:
            self.running.remove(request)
            self.ledger.release(request)

    def plan(self) -> Step:
        step = Step()
        candidates, budget = self._policy(self.running, self._admissible(), self.limits)
        for request in candidates:
            if request.generated:
                step.decodes.append(request)
                budget -= 1
            elif len(step.chunks) < self.limits.max_chunks:
                if request in self.waiting:
                    self._admit(request)
                tokens = min(request.uncomputed, budget)
                step.chunks.append((request, tokens))
                budget -= tokens
            elif request in self.waiting:
                break
            if budget == 0:
                break
        return step

    def complete(self, step: Step) -> list[Request]:
        """Returns the requests that gained a token: the decodes, then the prompts that ended."""
        advanced = step.decodes.copy()
        for request in advanced:
            request.computed += 1
        for request, tokens in step.chunks:
            request.computed += tokens
            if request.uncomputed == 0:
                advanced.append(request)
        for request in advanced:
            request.generated += 1
        return advanced

    def _admissible(self) -> Iterator[Request]:
        while self.waiting and len(self.running) < self.limits.max_running:
            first = next(iter(self.waiting))
            if not self.ledger.fits(first.kv_tokens):
                return
            yield first

    def _admit(self, request: Request) -> None:
        del self.waiting[request]
        self.running.append(request)
        self.ledger.reserve(request, request.kv_tokens)
