"""Starts a Triton that is to serve, and loads each model with the config that it should have."""

import functools
import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from control_plane.errors import HeadwayError
from control_plane.gpus import gpus
from control_plane.triton.callees import in_call_order
from control_plane.triton.configs import may_stall, moved_to_gateway
from control_plane.triton.connection import LoadFailed
from control_plane.triton.history import History
from control_plane.triton.provenance import changes_since_tuning
from control_plane.triton.repository import Repository
from control_plane.triton.server.devices import describe_placement, placed
from control_plane.triton.server.process import TritonServer

_log = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self,
        repository: Repository,
        required: list[str],
        optional: list[str],
        config_name: str,
        binary: Path | None,
        history: History | None,
        load_timeout_s: float,
    ) -> None:
        """An optional model that fails to load is left out, with a warning."""
        self._repository, self._config_name, self._binary = repository, config_name, binary
        self._history, self._load_timeout_s = history, load_timeout_s
        self._required, self._optional = required, optional
        self.server: TritonServer | None = None

    def start(self, **options: Any) -> TritonServer:
        """`options` are for the `TritonServer`."""
        root, binary = self._repository.root, self._binary
        self.server = server = TritonServer(root, binary=binary, config_name=self._config_name, **options)
        server.start()
        models = dict.fromkeys([*self._required, *self._optional])
        loads: dict[str, Future[None]] = {}

        @functools.cache
        def callees(model: str) -> list[str]:
            return [name for name in self._repository.callees(model, self._config_name) if name in models]

        with ThreadPoolExecutor(4) as pool:
            try:
                for model in in_call_order(models, callees):
                    earlier = [loads[name] for name in callees(model) if name in loads]
                    loads[model] = pool.submit(self._load, server, model, earlier)
                for model, load in loads.items():
                    try:
                        load.result()
                    except HeadwayError as error:
                        if model in self._required:
                            raise
                        _log.warning("%s; serving without it", error)
            except BaseException:
                # Before the pool is waited for, which would otherwise sit out the other loads.
                self.stop(at_once=True)
                raise
        return server

    def stop(self, *, at_once: bool = False) -> None:
        if self.server:
            self.server.stop(at_once=at_once)

    def keep_only(self, models: list[str]) -> None:
        """For the next start."""
        self._required, self._optional = [model for model in self._required if model in models], models

    def _load(self, server: TritonServer, model: str, callees: list[Future[None]]) -> None:
        # An ensemble would load its members as their files say, and a caller may look for its callees.
        wait(callees)
        for release in self._history.active.values() if self._history else ():
            if model in release.configs:
                try:
                    applied = placed(self._repository, model, release.parsed()[model], self._binary)
                    server.load(model, applied, self._load_timeout_s)
                    _log.info("%s: using the applied config, %s", model, release.name)
                    return
                except LoadFailed as error:
                    _log.warning("the applied config is left out: %s", error)
        config = self._repository.config(model, self._config_name)
        if self._repository.tuned_path(model, self._config_name).exists():
            changes = changes_since_tuning(self._repository, model, config, server.version)
            _log.info("%s: using configs/%s.pbtxt", model, self._config_name)
            if changes:
                _log.warning("%s was tuned when %s; tune it again", model, ", and ".join(changes))
        if may_stall(config):
            _log.info(
                "%s: the gateway takes over its priority levels and queue policy, which can stall Triton",
                model,
            )
        wanted = placed(self._repository, model, moved_to_gateway(config), self._binary)
        if gpus():
            _log.info("%s: %s", model, describe_placement(wanted))
        server.load(model, None if wanted == config else wanted, self._load_timeout_s)
