"""One server behind the gateway: whether it is well, what it has loaded, and what is in flight on it."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from dataclasses import dataclass
from http.client import HTTPException

from control_plane.gateway.upstreams.triton import TritonUpstream
from control_plane.gateway.upstreams.upstream import ModelInfo, Upstream
from control_plane.scheduling.admission.device import Device
from control_plane.scheduling.admission.routing import ReplicaLoad
from control_plane.triton.connection import Address
from control_plane.triton.metrics import read_page

# The pool of the replicas that are reserved for nobody.
SHARED = 0


@dataclass(frozen=True)
class ReplicaAddress:
    """As the user named it, so it may stand for several replicas."""

    address: Address
    metrics_url: str | None = None


class Replica:
    def __init__(self, named: ReplicaAddress, found: ReplicaAddress) -> None:
        self.named, self.address, self.metrics_url = named, found.address, found.metrics_url
        self.name = found.address.target
        self.upstream: Upstream = TritonUpstream(found.address)
        self.pool = SHARED
        # Why it gets no requests, or nothing if it does.
        self.trouble = "it has not answered yet"
        self.is_frozen = self.is_leaving = False
        self.joins = 0
        self.models: dict[str, ModelInfo] = {}
        self.loads: dict[str, ReplicaLoad] = {}
        self.device = Device()
        # Models that hung on it, each with the time from which one request may try it again.
        self.hung: dict[str, float] = {}
        # By model, the calls that it failed and that another replica was given.
        self.moved_off = Counter[str]()
        # In a primary, by model, how many its workers have overdue.
        self.overdue_elsewhere = Counter[str]()
        self.on_probation: set[str] = set()
        self.inspecting = asyncio.Lock()
        # By model. Failed calls are sent again one at a time, so that a bad one cannot fail another twice.
        self.retrying = defaultdict[str, asyncio.Lock](asyncio.Lock)
        # Set to have it probed at once.
        self.suspected = asyncio.Event()

    @property
    def is_up(self) -> bool:
        return not (self.trouble or self.is_leaving)

    @property
    def is_idle(self) -> bool:
        return not any(load.rows for load in self.loads.values())

    def serves(self, model: str) -> bool:
        return self.is_up and model in self.models and model not in self.hung

    def takes(self, model: str, now: float) -> bool:
        if model in self.hung:
            is_due = now >= self.hung[model] and not self.loads[model].rows
            return is_due and self.is_up and model in self.models
        return self.serves(model)

    def overdue(self, model: str, now: float) -> int:
        """How many requests it has left without a first output for longer than their target."""
        waiting = (
            queued for queued in self.loads[model].unanswered if queued.streams or not queued.output_tokens
        )
        own = sum(now - queued.sent_at > queued.first_output_target_s for queued in waiting)
        return own + self.overdue_elsewhere[model]

    def is_silent_since(self, model: str, since: float) -> bool:
        return bool(self.loads[model].rows) and self.loads[model].heard_at < since

    async def metrics_page(self) -> str:
        with contextlib.suppress(OSError, ValueError, HTTPException):
            if self.metrics_url:
                return await asyncio.to_thread(read_page, self.metrics_url)
        return ""
