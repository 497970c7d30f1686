"""What became of a request, as the feedback loop, probation and the dashboard see it."""

from collections.abc import Sequence
from typing import NamedTuple

from control_plane.scheduling.sla import is_met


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
    # The gateway's own delays: in reading and tokenizing it, and in stalls while its first output was due.
    preparing_s: float = 0.0
    stalled_s: float = 0.0
    latency_s: float = 0.0  # to the whole answer, or 0 if none came

    def without_gateway_delay(self) -> "RequestRecord":
        """As it would have gone, for judging the model's settings."""
        if not self.first_output_s:
            return self
        first_output_s = max(self.first_output_s - self.preparing_s - self.stalled_s, 1e-6)
        ratio = self.first_output_slo_ratio * first_output_s / self.first_output_s
        return self._replace(
            met=self.met or (is_met(ratio) and is_met(self.tpot_slo_ratio)),
            queue_s=max(self.queue_s - self.preparing_s, 0.0),
            first_output_s=first_output_s,
            first_output_slo_ratio=ratio,
        )

    @property
    def was_shed(self) -> bool:
        return self.outcome in ("would_miss", "queue_full")

    @property
    def was_computed(self) -> bool:
        return self.outcome == "ok" and bool(self.replica)


Records = Sequence[RequestRecord]


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else 0.0
