"""Triton's own vLLM backend, with three additions. `headway export` copies this file into the model's folder.

- `max_num_seqs` and `max_num_batched_tokens` come from the config's parameters, where tuning sets them.
- A request's `headway_priority` reaches vLLM's scheduler. The backend itself passes no priority on.
- The process ends when vLLM's engine has died, so that the replica is restarted.
"""

import contextvars
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

_TUNED = ("max_num_seqs", "max_num_batched_tokens")
_priority = contextvars.ContextVar("priority", default=1)


def _load_backend() -> Any:
    folder = Path(os.environ.get("HEADWAY_VLLM_BACKEND", "/opt/tritonserver/backends/vllm"))
    spec = importlib.util.spec_from_file_location("triton_vllm_backend", folder / "model.py")
    if not (spec and spec.loader and (folder / "model.py").is_file()):
        raise RuntimeError(f"Triton's vLLM backend is not in {folder}: use NGC's vllm-python-py3 image")
    # It imports its own `utils`.
    sys.path.insert(0, str(folder))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


_backend = _load_backend()


class TritonPythonModel(_backend.TritonPythonModel):  # type: ignore[misc,name-defined]
    def initialize(self, arguments: dict[str, str]) -> None:
        written = json.loads(arguments["model_config"]).get("parameters", {})
        tuned = {key: int(written[key]["string_value"]) for key in _TUNED if key in written}
        engine_arguments = _backend.AsyncEngineArgs
        # The backend builds these from model.json alone. Each instance has a process of its own.
        _backend.AsyncEngineArgs = lambda **given: engine_arguments(**given | tuned)
        try:
            super().initialize(arguments)
        finally:
            _backend.AsyncEngineArgs = engine_arguments
        # Under any other policy, vLLM may refuse a request that has a priority.
        if self.vllm_engine_config.get("scheduling_policy") == "priority":
            generate = self._llm_engine.generate
            self._llm_engine.generate = lambda *given, **named: generate(
                *given, priority=_priority.get(), **named
            )

    async def _infer(self, request: Any) -> None:
        await super()._infer(_noted(request))
        self._end_if_dead()

    # Its name in the backend's releases before embeddings came.
    async def _generate(self, request: Any) -> None:
        await super()._generate(_noted(request))
        self._end_if_dead()

    def _end_if_dead(self) -> None:
        if getattr(self._llm_engine, "errored", False):
            os._exit(1)


def _noted(request: Any) -> Any:
    """Each request has a task, and so a context, of its own. In vLLM too, a lower number goes first."""
    asked = json.loads(request.parameters() or "{}").get("headway_priority")
    _priority.set(asked if type(asked) is int else 1)
    return request
