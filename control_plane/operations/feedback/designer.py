"""Asks the simulator for a config, in a process of its own, so that no request waits for it."""

import asyncio
import os
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from control_plane.errors import HeadwayError, Overloaded
from control_plane.gateway.models.catalog import Catalog
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.processes import Worker, WorkerDied
from control_plane.spec.mix import SlaMix
from control_plane.spec.workload import Workload
from control_plane.triton.configs import CONFIG_FILE, ModelConfig, config_text
from control_plane.triton.repository import PROFILE_PATH, bundled_root

if TYPE_CHECKING:
    from control_plane.tuning.commands.what_if import Design

BUNDLED = "a100-7b"
# Assumed, for its one GPU.
BUNDLED_PRICE_PER_HOUR = 2.0
MAX_WAITING = 4


class Designer:
    def __init__(self, fleet: Fleet, catalog: Catalog, results: Path) -> None:
        """`results` has a folder for each tuned model."""
        self._fleet, self._catalog, self._results = fleet, catalog, results
        self._worker: Worker | None = None
        self._turn = asyncio.Lock()
        self._waiting = 0

    def profiled(self) -> dict[str, bool]:
        """The models that can be simulated, and whether each streams."""
        infos = (self._catalog.models[name].info for name in self._catalog.names())
        return {
            info.name: info.streams
            for info in infos
            if not info.passes_through and self._profile(info.name).is_file()
        }

    async def design(
        self, model: str, sla_mix: SlaMix, workload: Workload, thoroughness: int = 1
    ) -> "Design":
        if self.is_estimate(model):
            question = "chat", BUNDLED, {"chat": (bundled_root() / "chat" / CONFIG_FILE).read_text()}
            return await self._ask(*question, sla_mix, workload, thoroughness)
        await self._catalog.get(model)
        if model not in self.profiled():
            raise HeadwayError(f"'{model}' has no profile to simulate it by: run 'headway tune'")
        configs = {name: config_text(config) for name, config in (await self.in_force(model)).items()}
        return await self._ask(model, self._profile(model), configs, sla_mix, workload, thoroughness)

    async def in_force(self, model: str) -> dict[str, ModelConfig]:
        """The configs of the models that it calls, and then its own."""
        info = (await self._catalog.get(model)).info
        replica = next((one for one in self._fleet.up if one.is_triton and model in one.models), None)
        if not replica:
            raise HeadwayError(f"no replica is serving '{model}' from Triton")
        configs = {name: (await replica.upstream.describe(name)).config for name in info.needs}
        return configs | {model: info.config}

    def is_estimate(self, model: str) -> bool:
        """Of a machine that the gateway does not have."""
        return model == BUNDLED and model not in self._catalog.models

    def close(self) -> None:
        if self._worker:
            self._worker.kill()

    def _profile(self, model: str) -> Path:
        return self._results / model / PROFILE_PATH

    async def _ask(self, *question: Any) -> "Design":
        if self._waiting >= MAX_WAITING:
            raise Overloaded(f"{MAX_WAITING} simulations are waiting: try again in a moment")
        self._waiting += 1
        # A caller who leaves must not leave an answer behind for the next.
        return await asyncio.shield(self._ask_in_turn(question))

    async def _ask_in_turn(self, question: tuple[Any, ...]) -> "Design":
        try:
            async with self._turn:
                # Linux shares the cores out by session, so it yields only to those in its own.
                self._worker = self._worker or Worker(process_group=0)
                design: Design = await self._worker.call(partial(_design, *question))
                return design
        except WorkerDied as error:
            self._worker = None
            raise HeadwayError(f"the simulator's process {error}") from None
        finally:
            self._waiting -= 1


def _design(*question: Any) -> "Design":
    os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, os.getppid()) + 5)
    # Imported here, since the gateway starts seconds sooner without SciPy.
    from control_plane.tuning.commands.what_if import Question, design

    return design(Question(*question))
