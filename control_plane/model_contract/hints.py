"""What the gateway tells an LLM's engine, as request parameters. Python models cannot see `priority`."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from control_plane.errors import BadInput, brief
from control_plane.scheduling.steps.step import Request, Urgency

PREFIX = "headway_"
_TIMES = {"headway_ttft_us": "ttft_s", "headway_tpot_us": "tpot_s", "headway_longest_step_us": "max_step_s"}
_NUMBERS = {"headway_priority", "headway_best_effort", "headway_waited_us", *_TIMES}
# The config is in force again this long after the last word, so a gateway that dies leaves nothing behind.
LEASE_S = 10.0
# A request may be given a name. Another, which has only parameters, then ends it by that name.
NAME, CANCEL = f"{PREFIX}request", f"{PREFIX}cancel"
# Named streams with the same value here get a step's tokens in one response, on any one of them. Its
# `text_output` has a second string: JSON that gives, by name, the number of a token and the texts from it on.
BUNDLE = f"{PREFIX}bundle"
_MARK = f"{PREFIX}adjust"
_MAX = {"step_token_budget": 16384, "max_running_requests": 2048, "yields_from": 100, "percent_of_time": 100}


@dataclass(frozen=True)
class SchedulingHints:
    """Who sent a request, and how urgent it is."""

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


@dataclass(frozen=True)
class Adjustment:
    """A change to a running LLM, sent as a request that has only parameters. None is as configured."""

    step_token_budget: int | None = None
    max_running_requests: int | None = None
    # Work of this priority and less urgent leaves the device to other models for the rest of the time.
    yields_from: int | None = None
    percent_of_time: int | None = None

    def parameters(self) -> dict[str, int]:
        return {_MARK: 1} | {PREFIX + name: value for name, value in asdict(self).items() if value}

    @classmethod
    def read(cls, parameters: dict[str, Any]) -> Self | None:
        if _MARK not in parameters:
            return None
        values = {name: parameters[PREFIX + name] for name in _MAX if PREFIX + name in parameters}
        for name, value in values.items():
            if type(value) is not int or not 1 <= value <= _MAX[name]:
                raise BadInput(f"{PREFIX}{name} must be a whole number from 1 to {_MAX[name]}")
        return cls(**values)

    def rest_s(self, requests: Iterable[Request], step_s: float) -> float:
        """After a step of this length, with these requests left."""
        if not (self.yields_from and self.percent_of_time):
            return 0.0
        if any(request.urgency.priority < self.yields_from for request in requests):
            return 0.0
        return step_s * (100 / self.percent_of_time - 1)
