"""What became of a request, as the feedback loop, probation and the dashboard see it."""

from collections.abc import Sequence
from typing import NamedTuple


class RequestRecord(NamedTuple):
    arrived_at: float
    ended_at: float
    sla: str
    outcome: str  # "ok", or the reason why not
    # None where it says nothing of the service, as when the client left.
    met: bool | None
    # The share of its class that may miss. None is best effort.
    allowed_misses: float | None = None
    queue_s: float = 0.0
    first_output_s: float = 0.0
    tpot_s: float = 0.0
    # Each time over its target, and 0 where there is no target or no answer.
    first_output_slo_ratio: float = 0.0
    tpot_slo_ratio: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    rows: int = 1
    cache: str = ""  # empty if it could not be cached
    replica: str = ""  # empty if it reached none

    @property
    def was_shed(self) -> bool:
        return self.outcome in ("would_miss", "queue_full")

    @property
    def was_computed(self) -> bool:
        return self.outcome == "ok" and bool(self.replica)


Records = Sequence[RequestRecord]


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else 0.0
