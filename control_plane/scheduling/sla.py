"""Whether a request met its SLA, and the percentile that an SLA speaks of.

A request's SLO ratio is its worst time as a share of that time's target, so above 1 is a miss. A
target of infinity is not checked. A time of infinity means that no answer came, which is always a
miss. The gateway, the load driver and the simulators all judge by these functions.
"""

import math
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeVar

# One time in seconds, or a NumPy array of them.
Seconds = TypeVar("Seconds", bound=Any)


def time_per_token_s(first_to_last_s: float, output_tokens: float) -> float:
    """TPOT: the mean gap between a stream's tokens."""
    return first_to_last_s / max(output_tokens - 1, 1)


def share_of_target(seconds: Seconds, target_s: float) -> Seconds:
    if target_s < math.inf:
        return seconds / target_s  # type: ignore[no-any-return]
    # This takes every finite time to 0. Dividing by infinity would make an infinite one NaN.
    return seconds / sys.float_info.max / sys.float_info.max  # type: ignore[no-any-return]


def slo_ratio(
    first_output_s: Seconds,
    tpot_s: Seconds,
    first_output_target_s: float,
    tpot_target_s: float = math.inf,
    maximum: Callable[[Seconds, Seconds], Seconds] = max,
) -> Seconds:
    """Of a stream, or of a whole answer, whose first output is its last and whose TPOT is 0.

    For arrays, pass `numpy.maximum`.
    """
    return maximum(
        share_of_target(first_output_s, first_output_target_s), share_of_target(tpot_s, tpot_target_s)
    )


def unstreamed_slo_ratio(
    whole_s: float, output_tokens: float, ttft_target_s: float, tpot_target_s: float
) -> float:
    """Of a generation whose tokens are not seen until the end. It has the time that a stream would have."""
    return share_of_target(whole_s, ttft_target_s + max(output_tokens - 1, 1) * tpot_target_s)


def is_met(ratio: Any) -> Any:
    """Of an SLO ratio, or of each in an array."""
    return ratio <= 1


def percentile_index(count: int, share: float) -> int:
    """Where `percentile` lies among so many sorted values."""
    # Rounded first, since 0.07 * 100 is a little over 7.
    return max(math.ceil(round(share * count, 6)) - 1, 0)


def percentile(values: Collection[float], share: float) -> float:
    """The least value that this share of the values does not exceed (the nearest rank), or 0 of none.

    So the 99th percentile is within a target exactly when 99% of the requests are.
    """
    return sorted(values)[percentile_index(len(values), share)] if len(values) else 0.0
