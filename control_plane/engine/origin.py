"""A request's class and targets, as request parameters. Python models cannot see Triton's `priority`."""

import math
from typing import Any

from control_plane.errors import BadInput, brief
from control_plane.scheduling.steps import Urgency

PREFIX = "headway_"
_TIMES = {
    "headway_ttft_us": "ttft_s",
    "headway_tpot_us": "tpot_s",
    "headway_longest_step_us": "longest_step_s",
}


def urgency_parameters(urgency: Urgency) -> dict[str, int]:
    times_s = {key: getattr(urgency, name) for key, name in _TIMES.items()}
    times_us = {
        key: min(math.ceil(seconds * 1e6), 2**62) for key, seconds in times_s.items() if seconds < math.inf
    }
    return {"headway_priority": urgency.priority, **times_us}


def read_urgency(parameters: dict[str, Any]) -> Urgency:
    for key in parameters.keys() & {"headway_priority", *_TIMES}:
        if type(parameters[key]) is not int or parameters[key] < 1:
            raise BadInput(f"{key} must be a whole number of at least 1, not {brief(parameters[key])}")
    times_s = {name: parameters[key] / 1e6 for key, name in _TIMES.items() if key in parameters}
    return Urgency(parameters.get("headway_priority", 1), **times_s)
