"""What recent traffic says of a model: how many replicas it needs, and whether its requests have changed."""

from collections.abc import Sequence
from dataclasses import dataclass

from control_plane.scheduling.admission.request import OUTPUT_TOKEN_WORK
from control_plane.scheduling.control.observations import RequestRecord, mean

# Of its capacity, what a replica is meant to carry, so that there is time to start another.
UTILIZATION = 0.8


@dataclass(frozen=True)
class TunedCapacity:
    goodput_rps: float
    lengths: tuple[float, float] | None  # the mean prompt and output, in tokens


def replicas_for(
    recent: Sequence[RequestRecord],
    window_s: float,
    tuned: TunedCapacity | None,
    limit_rows: int,
    replicas: int,
) -> float:
    """A fraction, since models share replicas. `limit_rows` is one replica's."""
    computed = [each for each in recent if each.was_computed]
    if not (offered := len(computed) + sum(each.was_shed for each in recent)):
        return 0.0
    if tuned:
        needed = offered / window_s / tuned.goodput_rps
        if tuned.lengths and computed:
            seen = mean([_work(each.prompt_tokens, each.output_tokens) for each in computed])
            needed *= seen / _work(*tuned.lengths)
    else:
        # By Little's law, this is how much of its in-flight limit was in use.
        row_s = sum(each.rows * (each.ended_at - each.arrived_at - each.queue_s) for each in computed)
        needed = row_s / window_s / limit_rows
    # Whatever the estimate says, replicas that turn work away are full.
    if len(computed) < 0.95 * offered:
        needed = max(needed, replicas * min(offered / max(len(computed), 1), 4))
    return needed / UTILIZATION


def _work(prompt_tokens: float, output_tokens: float) -> float:
    return prompt_tokens + OUTPUT_TOKEN_WORK * output_tokens


_FACTOR = 1.5
# Once it has drifted, it must come back this near before the wait begins anew.
_BACK_FACTOR = 1.3
_MIN_REQUESTS = 20
Lengths = tuple[float, float]  # the mean prompt and output, in tokens


class Drift:
    def __init__(self, planned: Lengths | None) -> None:
        """Without `planned`, the first traffic that it sees stands in."""
        self._planned = planned
        self._since: float | None = None

    def observe(self, now: float, recent: Sequence[RequestRecord], timeout_s: float) -> str | None:
        """Says how the traffic has changed, once for each lasting change."""
        answered = [each for each in recent if each.outcome == "ok"]
        if len(answered) < _MIN_REQUESTS:
            return None
        seen = mean([e.prompt_tokens for e in answered]), mean([e.output_tokens for e in answered])
        planned = self._planned = self._planned or seen
        factor = _FACTOR if self._since is None else _BACK_FACTOR
        changes = [
            f"{name} average {new:.0f} tokens, not {old:.0f}"
            for name, old, new in zip(("prompts", "answers"), planned, seen, strict=True)
            if old and new and not 1 / factor < new / old < factor
        ]
        if not changes:
            self._since = None
            return None
        self._since = now if self._since is None else self._since
        if now - self._since < timeout_s:
            return None
        self._planned, self._since = seen, None
        return ", and ".join(changes)
