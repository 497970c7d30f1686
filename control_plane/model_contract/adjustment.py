"""What the gateway changes in a running LLM, sent as a request that has only parameters."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Self

from control_plane.errors import BadInput
from control_plane.model_contract.hints import PREFIX
from control_plane.scheduling.steps.step import Request

# The config is in force again this long after the last word, so a gateway that dies leaves nothing behind.
LEASE_S = 10.0
_MARK = f"{PREFIX}adjust"
_MOST = {"step_token_budget": 16384, "max_running_requests": 2048, "yields_from": 100, "percent_of_time": 100}


@dataclass(frozen=True)
class Adjustment:
    """None leaves a setting as configured."""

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
        values = {name: parameters[PREFIX + name] for name in _MOST if PREFIX + name in parameters}
        for name, value in values.items():
            if type(value) is not int or not 1 <= value <= _MOST[name]:
                raise BadInput(f"{PREFIX}{name} must be a whole number from 1 to {_MOST[name]}")
        return cls(**values)

    def rest_s(self, requests: Iterable[Request], step_s: float) -> float:
        """After a step of this length, with these requests left."""
        if not (self.yields_from and self.percent_of_time):
            return 0.0
        if any(request.urgency.priority < self.yields_from for request in requests):
            return 0.0
        return step_s * (100 / self.percent_of_time - 1)
