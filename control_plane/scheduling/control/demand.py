"""How many replicas a model's traffic needs."""

from collections.abc import Sequence
from dataclasses import dataclass

from control_plane.scheduling.admission.request import OUTPUT_TOKEN_WORK
from control_plane.scheduling.control.observations import Served, mean

# Of its capacity, what a replica is meant to carry, so that there is time to start another.
UTILIZATION = 0.8


@dataclass(frozen=True)
class Tuned:
    goodput_rps: float
    lengths: tuple[float, float] | None  # the mean prompt and output, in tokens


def replicas_for(
    recent: Sequence[Served], window_s: float, tuned: Tuned | None, limit_rows: int, replicas: int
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
