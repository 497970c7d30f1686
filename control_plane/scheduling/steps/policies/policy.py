"""What a policy may decide, and what it is told."""

from abc import ABC, abstractmethod
from typing import ClassVar

from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.pool import Pool
from control_plane.scheduling.steps.step import Request, Step, StepLimits


class Policy(ABC):
    reserves_answers: ClassVar[bool] = False
    cuts_prompts: ClassVar[bool] = True

    def __init__(self, limits: StepLimits) -> None:
        self.limits = limits

    @classmethod
    def token_budget(cls, limits: StepLimits) -> int:
        """Where prompts go whole, the longest must fit beside the decodes."""
        if cls.cuts_prompts:
            return limits.step_tokens
        return max(limits.step_tokens, limits.context_tokens + limits.max_running)

    @abstractmethod
    def fill(self, batch: Batch, pool: Pool, now: float) -> None: ...

    def rank(self, request: Request) -> tuple[float, ...]:
        """The order of the queue. Ties go by arrival."""
        return (request.urgency.priority,)

    def is_steady(self, pool: Pool) -> bool:
        """Whether it will go on decoding every request until one comes or ends."""
        return not pool.waiting

    def arrived(self, request: Request) -> None:
        return

    def stepped(self, step: Step, seconds: float) -> None:
        return

    def ended(self, request: Request) -> None:
        return
