"""Puts together what runs beside a gateway's requests."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from control_plane.errors import BadInput
from control_plane.gateway.pipeline.pipeline import Pipeline
from control_plane.operations.designer import Designer
from control_plane.operations.engines import Engines
from control_plane.operations.pulse import Pulse
from control_plane.operations.rollouts import Rollouts
from control_plane.operations.steering import Steering
from control_plane.spec.mix import SlaMix
from control_plane.triton.history import History, fingerprint_on_disk
from control_plane.triton.repository import DEFAULT_OUTPUT, Repository

_PAUSE_S = 5
_log = logging.getLogger(__name__)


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
    def __init__(self, pipeline: Pipeline, started: Started) -> None:
        self.pipeline, self.started, self.history = pipeline, started, started.history
        self.designer = Designer(pipeline, started.results)
        self.rollouts = Rollouts(pipeline, self.history, self._on_disk)
        self._engines = Engines(pipeline)
        self.steering = Steering(pipeline, self._engines, self.rollouts, self.designer)
        self.steering.is_allowed = started.feedback
        self.pulse = Pulse(pipeline, self._engines, self.steering)
        series = pipeline.metrics.series
        self.history.on_entry = lambda entry: series("changes", entry.model, entry.kind, entry.outcome).inc()

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        background_tasks = self.pulse.keep_beating, self._engines.keep_told, self.steering.keep_replanning
        return [_persistently(each) for each in (*background_tasks, self.rollouts.keep_in_force)]

    async def drain(self) -> None:
        self.designer.close()
        await self.rollouts.drain()

    def _on_disk(self, model: str) -> str:
        with contextlib.suppress(BadInput, OSError):
            if root := self.started.repository:
                return fingerprint_on_disk(Repository(root), model, self.started.config_name)
        return ""


async def _persistently(chore: Callable[[], Awaitable[None]]) -> None:
    """Requests can be served without any of these, so a failure here must not end the gateway."""
    while True:
        try:
            await chore()
        except Exception as error:
            _log.warning("%s failed, and starts again: %s: %s", chore.__name__, type(error).__name__, error)
            await asyncio.sleep(_PAUSE_S)
