"""The way that a trial's requests take to the model."""

from dataclasses import dataclass
from typing import Literal, Self, get_args

from control_plane.triton.configs import ModelConfig, parameter
from control_plane.triton.provenance import ROUTE_PARAMETERS

Way = Literal["gateway_grpc", "gateway_http", "triton"]
MAX_PROCESSES = 16


@dataclass(frozen=True)
class Route:
    way: Way = "gateway_grpc"
    processes: int = 1  # of the load driver, and as many workers of the gateway

    @classmethod
    def recorded_in(cls, config: ModelConfig) -> Self:
        """The usual one, unless the tuned config names another."""
        written, count = (parameter(config, key) for key in ROUTE_PARAMETERS)
        for way in get_args(Way):
            if way == written and count in map(str, range(1, MAX_PROCESSES + 1)):
                return cls(way, int(count))
        return cls()

    @property
    def workers(self) -> int:
        return 1 if self.way == "triton" else self.processes

    def __str__(self) -> str:
        if self.way == "triton":
            return "on bare Triton"
        protocol = "HTTP" if self.way == "gateway_http" else "gRPC"
        return f"through the gateway over {protocol}" + f", with {self.workers} workers" * (self.workers > 1)
