"""Keeps loaded, beside a model that is being measured, the models that its code calls."""

import contextlib
from pathlib import Path

from control_plane.errors import BadInput
from control_plane.triton.callees import CALLEES_PARAMETER, unloaded_callee
from control_plane.triton.configs import ModelConfig, moved_to_gateway, uncached
from control_plane.triton.connection import LoadFailed, Triton
from control_plane.triton.repository import Repository
from control_plane.triton.server.devices import placed


class CalleeLoader:
    """They are not tuned: each runs as `serve` would run it, and its time counts as its caller's."""

    def __init__(
        self,
        model: str,
        repository: Repository | None = None,
        config_name: str | None = None,
        binary: Path | None = None,
    ) -> None:
        """Without a repository, as on a borrowed server, only failed requests show what is called."""
        self._model, self._repository = model, repository
        self._config_name, self._binary = config_name, binary
        # Each after those that it calls. None leaves the config to the server.
        self.configs: dict[str, ModelConfig | None] = {}
        # Those that a server did not have loaded already.
        self.loaded: list[str] = []
        self._warnings: list[str] = []
        self._failures: dict[str, LoadFailed] = {}
        self._parts = repository.with_dependencies([model], bls=False) if repository else [model]
        if repository:
            # By their own configs, since the tuned ones are about to be replaced, and may be damaged.
            for part in self._parts:
                self._warnings += repository.callee_warnings(part)
                for callee in repository.callees(part):
                    if callee not in self._parts:
                        self._add(callee)

    @property
    def notes(self) -> list[str]:
        names = ", ".join(f"'{name}'" for name in self.configs if name not in self._failures)
        measured = f"it was measured end to end with what it calls, which is not tuned: {names}"
        failures = [f"{error}; it was measured without that" for error in self._failures.values()]
        return [*([measured] if names else []), *failures, *dict.fromkeys(self._warnings)]

    def load(self, triton: Triton, timeout_s: float) -> None:
        """A callee may be a guess, so one that fails to load is an error only once a request needs it."""
        ready = {name for name, is_ready in triton.models().items() if is_ready} if self.configs else set()
        for name, config in self.configs.items():
            if name in ready or name in self._failures:
                continue
            if name not in self.loaded:
                self.loaded.append(name)
            try:
                triton.load(name, config, timeout_s)
            except LoadFailed as error:
                self._failures[name] = error

    def load_missing(self, triton: Triton, error: str, timeout_s: float) -> bool:
        """True if a request failed for want of a model that is now loaded."""
        name = unloaded_callee(error, [name for name, ready in triton.models().items() if not ready])
        if name is None or name in self._parts:
            return False
        if is_new := name not in self.configs:
            self._add(name)
            self.load(triton, timeout_s)
            if self._repository:
                self._warnings.append(
                    f"only a failed request showed that it calls '{name}': for `serve --model`, "
                    f"list that in a `{CALLEES_PARAMETER}` parameter of its config"
                )
        if name in self._failures:
            raise LoadFailed(f"'{self._model}' calls '{name}', but {self._failures[name]}")
        return is_new

    def _add(self, model: str) -> None:
        repository = self._repository
        for name in repository.with_dependencies([model], self._config_name) if repository else [model]:
            if name not in self._parts:
                self.configs[name] = None
            # A config that does not parse is left for its load to report.
            with contextlib.suppress(BadInput):
                if repository:
                    self._warnings += repository.callee_warnings(name, self._config_name)
                if repository and name in self.configs:
                    self.configs[name] = self._as_served(repository, name)

    def _as_served(self, repository: Repository, name: str) -> ModelConfig | None:
        """The server that measures selects no named config, so that one is handed to it."""
        config = moved_to_gateway(repository.config(name, self._config_name))
        wanted = uncached(placed(repository, name, config, self._binary))
        return None if wanted == repository.config(name) else wanted
