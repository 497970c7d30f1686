"""Who sent a request and how urgent it is, as request parameters. Python models cannot see `priority`."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from control_plane.errors import BadInput, brief
from control_plane.scheduling.steps.step import Urgency

PREFIX = "headway_"
_TIMES = {
    "headway_ttft_us": "ttft_s",
    "headway_tpot_us": "tpot_s",
    "headway_longest_step_us": "longest_step_s",
}
_NUMBERS = {"headway_priority", "headway_best_effort", "headway_waited_us", *_TIMES}


@dataclass(frozen=True)
class SchedulingHints:
    urgency: Urgency = field(default=Urgency())
    tenant: str = ""
    waited_s: float = 0.0  # before it reached Triton

    def parameters(self) -> dict[str, int | str]:
        times_s = {key: getattr(self.urgency, name) for key, name in _TIMES.items()}
        times_s["headway_waited_us"] = self.waited_s
        values: dict[str, int | str] = {
            key: min(math.ceil(seconds * 1e6), 2**62)
            for key, seconds in times_s.items()
            if 0 < seconds < math.inf
        }
        values |= {"headway_best_effort": 1} if self.urgency.best_effort else {}
        return values | {"headway_priority": self.urgency.priority, "headway_tenant": self.tenant}

    @classmethod
    def read(cls, parameters: dict[str, Any]) -> Self:
        for key in parameters.keys() & _NUMBERS:
            if type(parameters[key]) is not int or parameters[key] < 1:
                raise BadInput(f"{key} must be a whole number of at least 1, not {brief(parameters[key])}")
        times_s = {name: parameters[key] / 1e6 for key, name in _TIMES.items() if key in parameters}
        urgency = Urgency(
            parameters.get("headway_priority", 1), **times_s, best_effort="headway_best_effort" in parameters
        )
        return cls(
            urgency, str(parameters.get("headway_tenant", "")), parameters.get("headway_waited_us", 0) / 1e6
        )
