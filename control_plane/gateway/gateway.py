"""Puts a gateway's parts together, and does what concerns several of them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.models.leases import Board, Leases
from control_plane.gateway.models.own_triton import keep_alive
from control_plane.gateway.models.sequences import Sequences
from control_plane.gateway.offload import Offload
from control_plane.gateway.pipeline.accounting import Telemetry
from control_plane.gateway.pipeline.pipeline import Pipeline
from control_plane.gateway.redis.sharing import Sharing
from control_plane.gateway.settings import LiveSettings
from control_plane.gateway.telemetry.metrics import Metrics
from control_plane.gateway.telemetry.recent import RecentRequests
from control_plane.gateway.telemetry.recorder import Row
from control_plane.gateway.telemetry.stalls import Stalls
from control_plane.gateway.telemetry.tracing import Tracer
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import ReplicaAddress
from control_plane.triton.server.supervisor import Supervisor

# Within the usual timeout of a probe, and of the dashboard's polls.
_READY_TIMEOUT_S = 3


@dataclass(frozen=True)
class Backend:
    addresses: tuple[ReplicaAddress, ...]
    repository: Path | None  # where the models' tokenizers are
    only: frozenset[str]
    supervisor: Supervisor | None
    state: Path  # where batches are kept


class Peers:
    """The gateway's other processes. A gateway of one process has none, and this stands for them."""

    # Where they post their claims on in-flight limits.
    board: Board | None = None

    def sequences(self, holder: str) -> Sequences:
        return Sequences()

    async def sync(self) -> None:
        """Brings what is known of them up to date."""

    async def reloaded(self, name: str) -> None:
        pass

    async def clear_cache(self, model: str | None, tenant: str | None) -> int:
        return 0

    async def drain(self, timeout_s: float) -> None:
        pass


class Gateway:
    def __init__(
        self, settings: LiveSettings, backend: Backend, record: Callable[[Row], None] | None, peers: Peers
    ) -> None:
        self.settings, self.record, self.peers, self._supervisor = settings, record, peers, backend.supervisor
        self.state = backend.state
        self.fleet = Fleet(backend.addresses, settings.file)
        self.sharing = Sharing(settings.file.redis.get_secret_value()) if settings.file.redis else None
        boards = [board for board in (self.sharing and self.sharing.board, peers.board) if board]
        self._leases = Leases(boards) if boards else None
        self.catalog = Catalog(
            self.fleet, settings.config, backend.repository, backend.only, self._leases, peers.sequences
        )
        self.metrics = Metrics(self.fleet, self.catalog)
        self.recent = RecentRequests()
        self.offload = Offload()
        self._tracer, self._stalls = Tracer(settings.file.tracing), Stalls()
        telemetry = Telemetry(self.metrics, self.recent, self._tracer, record)
        self.pipeline = Pipeline(settings, self.fleet, self.catalog, telemetry, self._stalls, self.sharing)
        gauge = self.metrics.gauge
        gauge("settings_valid", "Whether the settings file was last read well", lambda: not settings.error)
        self.restarts, self.last_restart = 0, ""  # of its own Triton
        if sharing := self.sharing:
            gauge("redis_up", "Whether quotas and the cache are being shared", lambda: sharing.is_up)

    async def start(self) -> None:
        if self.sharing:
            await self.sharing.connect()
        await self.fleet.start()
        await self.catalog.refresh()

    def background_tasks(self) -> list[Callable[[], Awaitable[None]]]:
        supervisor = self._supervisor
        return [
            self._stalls.keep_watching,
            self.fleet.keep_current,
            self.catalog.keep_current,
            self.catalog.keep_reading_tokenizers,
            *([self._leases.keep_current] if self._leases else []),
            *([self.sharing.keep_alive] if self.sharing else []),
            *(
                [partial(keep_alive, supervisor, self.fleet, self.catalog, self._restarted)]
                if supervisor
                else []
            ),
        ]

    async def close(self) -> None:
        await self.pipeline.close()
        await self.offload.close()
        await self.fleet.close()
        if self.sharing:
            await self.sharing.close()
        await asyncio.to_thread(self._tracer.close)

    def _restarted(self, trouble: str) -> None:
        self.restarts += 1
        self.last_restart = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S}: {trouble}"
        self.metrics.restarts.inc()

    @property
    def can_answer(self) -> bool:
        """Anything at all: by a model, a fallback at a URL, or the cache."""
        if self.pipeline.draining:
            return False
        names, file = self.catalog.models, self.settings.file
        return (
            any(replica.serves(name) for replica in self.fleet.replicas for name in replica.models)
            or any(fallback.url for name in names for fallback in file.model(name).fallback)
            or bool(self.pipeline.activity.cache_bytes)
        )

    async def is_ready(self) -> bool:
        if self.pipeline.draining or any(map(self.catalog.is_out_of_order, self.catalog.names())):
            return False
        ready: set[str] = set()
        for replica in self.fleet.up:
            # Triton itself says no for as long as any model that once failed or was unloaded is listed.
            with contextlib.suppress(RequestError, TimeoutError):
                async with asyncio.timeout(_READY_TIMEOUT_S):
                    ready |= await replica.upstream.models()
            if ready and self.catalog.only <= ready:
                return True
        return False

    async def reloaded(self, name: str) -> None:
        """Forgets what was known of a model, and the answers that depended on it."""
        await asyncio.gather(self.catalog.refresh(reloaded=name), self.peers.reloaded(name))
        for model in list(self.catalog.models.values()):
            if self.sharing and name in (model.info.name, *model.info.needs):
                await self.sharing.cache.clear(model.info.name, None)

    async def clear_cache(self, model: str | None, tenant: str | None) -> int:
        return await self.pipeline.clear_cache(model, tenant) + await self.peers.clear_cache(model, tenant)

    async def reconfigure(self) -> None:
        """Requests under way go on."""
        self.pipeline.reconfigure()
        self.fleet.reconfigure(self.settings.file)
        await self.catalog.reconfigure(self.settings.config)
