"""The step scheduler inside another's engine, which keeps its own KV cache and has the last word on a step.

A plan is only advice there. So no step is completed: before each plan, `follow` is told how things stand.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.pool import held_tokens
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import Request, Step, StepLimits

_UNLIMITED = 2**60
_PEAK_HALF_LIFE_S = 30.0


class Progress(NamedTuple):
    """Of a request that holds a slot in the engine. It counts the steps that are still being run."""

    request: Request
    computed: int
    generated: int


@dataclass(frozen=True)
class _HostLimits(StepLimits):
    @property
    def slots(self) -> int:
        """The engine has none to spare, so a paused request holds one of those that could run."""
        return self.max_running


class GuestScheduler(StepScheduler):
    def __init__(
        self, slots: int, step_tokens: int, policy: type[Policy], reuse: Callable[[Request], int]
    ) -> None:
        super().__init__(_HostLimits(slots, step_tokens, _UNLIMITED, slots, _UNLIMITED), policy, reuse)
        self._planned: Step | None = None
        self._is_admitting = True
        # By priority: the most slots that the class has lately held.
        self._peaks: dict[int, float] = {}
        self._followed_at = 0.0

    def follow(self, running: Iterable[Progress], free_tokens: int, now: float) -> None:
        """`now` is when the next step will begin, and so when the tokens that are on their way will come."""
        if self._planned and len(self._levels) > 1:
            self._settle_shares(self._planned, 1)
        believed, self._planned = dict.fromkeys(self.running), None
        used_tokens = unwritten_tokens = owners = 0
        for request, computed, generated in running:
            believed.pop(request, None)
            self._advance(request, computed, generated, now)
            used_tokens, owners = used_tokens + held_tokens(request), owners + 1
            unwritten_tokens += max(request.uncomputed - 1, 0)
        for request in believed:
            level = self._levels[request.level]
            level.pool.remove(request)
            request.reserved = request.computed = 0
            level.pool.enqueue(request, level.policy.rank(request))
        # The engine has turned these away or evicted them, so those that run must go on to make room.
        self._is_admitting = not (believed and owners)
        self.ledger.used_tokens, self.ledger.owners = used_tokens, owners
        self._follow_peaks(now)
        self.ledger.capacity_tokens = used_tokens + max(free_tokens - unwritten_tokens, 0)

    def plan(self, now: float) -> Step:
        self._planned = super().plan(now)
        return self._planned

    def admit(self, request: Request, step: Step) -> bool:
        # One that is evicted must have left the engine before it comes back.
        return (
            self._is_admitting
            and request not in step.evicted
            and self._leaves_room_above(request)
            and super().admit(request, step)
        )

    def make_room(self, decodes: list[Request], step: Step) -> list[Request]:
        """The engine makes its own, in the order of `eviction_order`."""
        return decodes

    def _leaves_room_above(self, request: Request) -> bool:
        """Were less urgent work to take every slot that comes free, each urgent arrival would evict some."""
        kept = sum(
            max(round(peak) - self._slots_of(priority), 0)
            for priority, peak in self._peaks.items()
            if priority < request.level
        )
        return not kept or self.ledger.owners + min(kept, self.limits.slots // 2) < self.limits.slots

    def _follow_peaks(self, now: float) -> None:
        left, self._followed_at = 0.5 ** (max(now - self._followed_at, 0) / _PEAK_HALF_LIFE_S), now
        self._peaks = {priority: left * peak for priority, peak in self._peaks.items() if left * peak > 0.5}
        for priority in self._levels:
            self._peaks[priority] = max(self._peaks.get(priority, 0), self._slots_of(priority))

    def _slots_of(self, priority: int) -> int:
        level = self._levels.get(priority)
        return len(level.pool) - len(level.pool.waiting) if level else 0

    def _advance(self, request: Request, computed: int, generated: int, now: float) -> None:
        pool = self._levels[request.level].pool
        was_decoding = bool(request.reserved) and request not in pool.prefilling
        if generated > request.generated:
            request.first_token_at = request.first_token_at if request.generated else now
            request.last_token_at = now
        request.computed, request.generated = computed, generated
        is_decoding = generated > 0 and request.uncomputed <= 1
        if not request.reserved or is_decoding != was_decoding:
            pool.remove(request)
            request.reserved = request.prompt_tokens + generated
            (pool.decoding if is_decoding else pool.prefilling).append(request)
