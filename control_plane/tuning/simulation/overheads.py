"""What a request costs on its way to Triton, and how that is fitted to live runs."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from control_plane.tuning.result import Bottleneck, Workers
from control_plane.tuning.route import Route

# Two runs tell a call's cost from a request's only if one made at most this share of the other's calls.
_FEWER_CALLS = 0.7
# A worker that is busier than this has no time to spare for a burst, or for a slow spell of its core.
MAX_WORKER_LOAD = 0.7


@dataclass(frozen=True)
class Usage:
    """Of one live run, for each answer."""

    rate_rps: float
    gateway_s: float  # of all its workers
    driver_s: float  # of its busiest process
    calls: float = 1.0  # to Triton. Below 1, the gateway merged requests


@dataclass(frozen=True)
class Overheads:
    """The CPU time outside Triton. Each process has one core at most."""

    gateway_s: float = 0.0  # for each request
    driver_s: float = 0.0
    # Of the run that showed them. A busy process spends less on a request, so the busiest run counts.
    rate_rps: float = 0.0
    # For each call to Triton, of a gateway that merges. Without merging it is part of `gateway_s`.
    call_s: float = 0.0
    route: Route = field(default_factory=Route)
    # The most that the route carried, where that was less than the model could. It covers shared cores.
    ceiling_rps: float | None = None
    # All that the gateway spent for each answer in the busiest run, on its calls too.
    answer_s: float = 0.0
    # By "grpc" and "http", where they were compared: `answer_s` of one saturated worker.
    saturated_s: dict[str, float] = field(default_factory=dict)

    @property
    def worker_s(self) -> float:
        """How long a request holds up the gateway as a whole."""
        return self.gateway_s / self.route.workers

    @property
    def request_s(self) -> float:
        """At the narrowest place on the route."""
        return max(self.worker_s, self.driver_s, 1 / (self.ceiling_rps or math.inf))

    @property
    def busier(self) -> Bottleneck:
        return "gateway" if self.worker_s >= self.driver_s else "driver"

    def slowed(self, factor: float) -> Self:
        """The ceiling stays, since it was measured whole, and not inferred from a latency."""
        gateway_s, driver_s, call_s = (factor * own for own in (self.gateway_s, self.driver_s, self.call_s))
        return replace(self, gateway_s=gateway_s, driver_s=driver_s, call_s=call_s)

    def refitted(self, busy: Usage, light: Usage | None = None) -> Self:
        """`light` is a run in which fewer requests were merged, if there was one."""
        if busy.rate_rps <= self.rate_rps:
            return self
        call_s = self.call_s
        if light and busy.calls <= _FEWER_CALLS * light.calls:
            call_s = max(0.0, (light.gateway_s - busy.gateway_s) / (light.calls - busy.calls))
        call_s = min(call_s, busy.gateway_s / busy.calls)
        return replace(
            self,
            gateway_s=busy.gateway_s - call_s * busy.calls,
            driver_s=busy.driver_s,
            rate_rps=busy.rate_rps,
            call_s=call_s,
            answer_s=busy.gateway_s,
            ceiling_rps=self.ceiling_rps and max(self.ceiling_rps, busy.rate_rps),
        )

    def workers_for(self, rate_rps: float) -> Workers:
        """For the way that was run, those that it had. For another, by the gateway's CPU time."""
        ran = {"gateway_grpc": "grpc", "gateway_http": "http"}.get(self.route.way)

        def needed(protocol: str) -> int:
            if protocol == ran or protocol not in self.saturated_s:
                return self.route.workers
            return max(1, math.ceil(rate_rps * self.saturated_s[protocol] / MAX_WORKER_LOAD))

        grpc = needed("grpc")
        # A request is cheaper over HTTP, so what held over gRPC holds there too.
        return Workers(grpc, min(needed("http"), grpc) if ran == "grpc" else needed("http"))
