"""Puts together what runs beside a gateway's requests."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from control_plane.errors import BadInput
from control_plane.gateway.gateway import Gateway
from control_plane.operations.feedback.controller import Controller
from control_plane.operations.feedback.designer import Designer
from control_plane.operations.feedback.engines import Engines
from control_plane.operations.feedback.sampler import Sampler
from control_plane.operations.rollout.canary import Canary
from control_plane.operations.rollout.rollouts import Rollouts
from control_plane.spec.mix import SlaMix
from control_plane.triton.history import History, fingerprint_on_disk
from control_plane.triton.repository import DEFAULT_OUTPUT, Repository

_SAMPLE_S = 2.0


@dataclass(frozen=True)
class Started:
    """What the gateway was started with."""

    sla_mix: SlaMix
    config_name: str
    repository: Path | None
    history: History
    feedback: bool

    @property
    def results(self) -> Path:
        return self.repository or DEFAULT_OUTPUT.resolve()


class Operations:
    def __init__(self, gateway: Gateway, started: Started) -> None:
        self.started, self.history = started, started.history
        settings, fleet, catalog, recent = gateway.settings, gateway.fleet, gateway.catalog, gateway.recent
        self.designer = Designer(fleet, catalog, started.results)
        canary = Canary(settings, fleet, recent)
        self.rollouts = Rollouts(
            fleet, catalog, gateway.sharing, canary, self.history, gateway.reloaded, self._on_disk
        )
        self._engines = Engines(fleet, catalog)
        self.controller = Controller(settings, catalog, recent, self._engines, self.rollouts, self.designer)
        self.controller.is_allowed = started.feedback
        self.sampler = Sampler(
            settings, fleet, catalog, recent, gateway.metrics, gateway.sharing, self._engines
        )
        changes = gateway.metrics.changes
        self.history.on_entry = lambda entry: changes.labels(entry.model, entry.kind, entry.outcome).inc()

    def background_tasks(self) -> list[Callable[[], Awaitable[None]]]:
        return [
            self._keep_sampling,
            self._engines.keep_told,
            self.controller.keep_replanning,
            self.rollouts.keep_in_force,
        ]

    async def drain(self) -> None:
        self.designer.close()
        await self.rollouts.drain()

    async def _keep_sampling(self) -> None:
        while True:
            await asyncio.sleep(_SAMPLE_S)
            await self._engines.read()
            self.controller.turn(time.monotonic())
            await self.sampler.sample()

    def _on_disk(self, model: str) -> str:
        with contextlib.suppress(BadInput, OSError):
            if root := self.started.repository:
                return fingerprint_on_disk(Repository(root), model, self.started.config_name)
        return ""
