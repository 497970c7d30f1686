"""One server behind the gateway: whether it is well, what it has loaded, and what is in flight on it."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from control_plane.gateway.upstreams.openai.client import Endpoint
from control_plane.gateway.upstreams.openai.replica import OpenAiReplica
from control_plane.gateway.upstreams.triton import TritonUpstream
from control_plane.gateway.upstreams.upstream import ModelInfo, Upstream
from control_plane.scheduling.admission.device import Device
from control_plane.scheduling.admission.routing import ReplicaLoad
from control_plane.spec.gateway import UpstreamSettings
from control_plane.triton.connection import Address
from control_plane.triton.metrics import read_page

# The pool of the replicas that are reserved for nobody.
SHARED = 0
# A replica that is well answers in milliseconds, and a scrape must not wait for one that is not.
METRICS_TIMEOUT_S = 2.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplicaAddress:
    """As the user named it, so it may stand for several replicas."""

    address: Address
    metrics_url: str | None = None
    # Of an OpenAI-compatible server. None for a Triton.
    api_path: str | None = None
    key: str = field(default="", repr=False)

    @classmethod
    def of_url(cls, server: UpstreamSettings) -> Self:
        parts, key = urlsplit(server.url), server.key.get_secret_value() if server.key else ""
        tls = parts.scheme == "https"
        return cls(
            Address(parts.hostname or "", parts.port or (443 if tls else 80), tls), None, parts.path, key
        )

    @property
    def is_triton(self) -> bool:
        return self.api_path is None

    @property
    def name(self) -> str:
        """Several servers may lie behind one port, under paths of their own."""
        return self.address.target + (self.api_path or "").removesuffix("/v1")

    def __str__(self) -> str:
        scheme = "https" if self.address.tls else "http"
        return str(self.address) if self.is_triton else f"{scheme}://{self.address.target}{self.api_path}"


class Replica:
    def __init__(self, named: ReplicaAddress, found: ReplicaAddress) -> None:
        self.named, self.address, self.metrics_url = named, found.address, found.metrics_url
        self.name, self.is_triton = found.name, found.is_triton
        self.upstream = TritonUpstream(found.address) if found.is_triton else _openai(named, found)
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
        # Models that answer nothing, left out or not, each with whether a client still waits patiently.
        self.silent: dict[str, bool] = {}
        self.silent_elsewhere: set[str] = set()  # in other workers
        self.metrics_trouble = ""
        self._reading_metrics: asyncio.Task[str] | None = None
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

    def has_hung(self, model: str) -> bool:
        return model in self.hung or model in self.silent or model in self.silent_elsewhere

    def forget_hang(self, model: str) -> None:
        self.hung.pop(model, None)
        self.silent.pop(model, None)
        if model in self.loads:
            self.loads[model].hear(time.monotonic())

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
        """Empty if it cannot be read. One that has failed is tried again, but nobody waits for that."""
        if not self.metrics_url:
            return self.upstream.metrics
        if not self._reading_metrics or self._reading_metrics.done():
            self._reading_metrics = asyncio.create_task(self._read_metrics(self.metrics_url))
        return "" if self.metrics_trouble else await asyncio.shield(self._reading_metrics)

    async def _read_metrics(self, url: str) -> str:
        page = trouble = ""
        try:
            async with asyncio.timeout(METRICS_TIMEOUT_S):
                page = await asyncio.to_thread(read_page, url, METRICS_TIMEOUT_S)
        except OSError as error:
            trouble = f"its metrics cannot be read ({str(error)[:200] or 'timed out'})"
        if trouble and not self.metrics_trouble:
            _log.warning("the Triton at %s: %s", self.name, trouble)
        elif self.metrics_trouble and not trouble:
            _log.info("the Triton at %s: its metrics can be read again", self.name)
        self.metrics_trouble = trouble
        return page


def _openai(named: ReplicaAddress, found: ReplicaAddress) -> Upstream:
    return OpenAiReplica(Endpoint(str(found), found.key, "" if named == found else named.address.target))
