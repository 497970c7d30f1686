"""A request as the gateway's scheduling sees it."""

import enum
import math
from dataclasses import dataclass, field

from control_plane.scheduling import sla

# An output token costs about twice a prompt token, which shares its step with many others.
OUTPUT_TOKEN_WORK = 2


class Stage(enum.Enum):
    NEW = enum.auto()
    QUEUED = enum.auto()
    IN_FLIGHT = enum.auto()
    ENDED = enum.auto()


class Refusal(enum.Enum):
    QUEUE_FULL = "queue_full"
    WOULD_MISS = "would_miss"


@dataclass(slots=True, eq=False)
class QueuedRequest:
    tenant: str
    weight: float
    priority: int
    arrived_at: float
    prompt_work: float  # tokens, or rows for a model without text
    output_tokens: int = 0  # expected
    rows: int = 1  # what it takes of the in-flight limit
    size_bytes: int = 0
    streams: bool = False  # whether its first token will be seen before its last
    # The tightest target of the more urgent classes that may arrive while it runs.
    urgent_target_s: float = math.inf
    # Infinite for a request that would rather wait than be refused.
    first_output_target_s: float = math.inf
    tpot_target_s: float = math.inf
    # A hash for each block of its prompt, which stands for all up to there.
    prefix_keys: tuple[int, ...] = ()
    urgent_tpot_s: float = math.inf  # of the same classes as `urgent_target_s`

    stage: Stage = Stage.NEW
    sent_at: float = 0.0
    first_output_at: float | None = None
    produced_tokens: int = 0
    # What the forecast knew when it was sent.
    work_ahead: float = 0.0
    stream_seconds_before: float = 0.0
    work: float = field(init=False)

    def __post_init__(self) -> None:
        self.work = self.prompt_work + OUTPUT_TOKEN_WORK * self.output_tokens

    def slo_ratio(self, ended_at: float) -> float:
        """Its worst time as a share of its target, or 0 without one."""
        targets_s = (self.first_output_target_s, self.tpot_target_s)
        tokens = self.produced_tokens / self.rows
        if self.first_output_at is not None:
            tpot_s = sla.time_per_token_s(ended_at - self.first_output_at, tokens)
            return sla.slo_ratio(self.first_output_at - self.arrived_at, tpot_s, *targets_s)
        if self.output_tokens:
            return sla.unstreamed_slo_ratio(ended_at - self.arrived_at, tokens, *targets_s)
        return sla.slo_ratio(ended_at - self.arrived_at, 0.0, *targets_s)
