"""What recent traffic says of a model: how many replicas it needs, and whether its requests have changed."""

from dataclasses import dataclass

from control_plane.scheduling.admission.request import OUTPUT_TOKEN_WORK
from control_plane.scheduling.control.observations import Records, mean

# Of its capacity, what a replica is meant to carry, so that there is time to start another.
UTILIZATION = 0.8
# Once lengths have drifted by the first factor, they must come back within the second to end the drift.
_DRIFT_FACTOR, _BACK_FACTOR = 1.5, 1.3
_MIN_REQUESTS = 20
Lengths = tuple[float, float]  # the mean prompt and output, in tokens


@dataclass(frozen=True)
class TunedCapacity:
    goodput_rps: float
    lengths: Lengths | None


def replicas_for(
    recent: Records, window_s: float, tuned: TunedCapacity | None, limit_rows: int, replicas: int
) -> float:
    """A fraction, since models share replicas. `limit_rows` is one replica's."""
    computed = [record for record in recent if record.was_computed]
    if not (offered := len(computed) + sum(record.was_shed for record in recent)):
        return 0.0
    if tuned:
        needed = offered / window_s / tuned.goodput_rps
        if tuned.lengths and computed:
            needed *= _work(*_mean_lengths(computed)) / _work(*tuned.lengths)
    else:
        # By Little's law, this is how much of its in-flight limit was in use.
        row_s = sum(done.rows * (done.latency_s - done.queue_s) for done in computed)
        needed = row_s / window_s / limit_rows
    # Whatever the estimate says, replicas that turn work away are full.
    if len(computed) < 0.95 * offered:
        needed = max(needed, replicas * min(offered / max(len(computed), 1), 4))
    return needed / UTILIZATION


def _work(prompt_tokens: float, output_tokens: float) -> float:
    return prompt_tokens + OUTPUT_TOKEN_WORK * output_tokens


def _mean_lengths(records: Records) -> Lengths:
    prompts, outputs = zip(*((record.prompt_tokens, record.output_tokens) for record in records), strict=True)
    return mean(prompts), mean(outputs)


class Drift:
    """Notices when requests have, for a long while, not been of the size that a config was chosen for."""

    def __init__(self, planned: Lengths | None) -> None:
        """Without `planned`, the first traffic that it sees stands in."""
        self._planned = planned
        self._since: float | None = None

    def observe(self, now: float, recent: Records, timeout_s: float) -> str | None:
        """Says how the traffic has changed, once for each lasting change."""
        answered = [record for record in recent if record.outcome == "ok"]
        if len(answered) < _MIN_REQUESTS:
            return None
        seen = _mean_lengths(answered)
        planned = self._planned = self._planned or seen
        factor = _DRIFT_FACTOR if self._since is None else _BACK_FACTOR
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
