"""Triton's own vLLM backend, with four additions. `headway export` copies this file into the model's folder.

- Its batching and its context come from the config's parameters, which tuning sets and the gateway reads.
- A request's `headway_priority` reaches vLLM's scheduler. The backend itself passes no priority on.
- The process ends when vLLM's engine has died, so that the replica is restarted.
- An error says whose fault it is, by the tags of Headway's own models. The backend's are all alike.
"""

import contextvars
import importlib.util
import json
import os
import sys
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# The config's parameters, each with vLLM's name for it.
_TUNED = {
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "max_context_tokens": "max_model_len",
}
_WATCH_S = 0.5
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
        _explain_bad_sampling()
        written = json.loads(arguments["model_config"]).get("parameters", {})
        tuned = {name: int(written[key]["string_value"]) for key, name in _TUNED.items() if key in written}
        engine_arguments = _backend.AsyncEngineArgs
        # The backend builds these from model.json alone. Each instance has a process of its own.
        _backend.AsyncEngineArgs = lambda **given: engine_arguments(**given | tuned)
        try:
            super().initialize(arguments)
        finally:
            _backend.AsyncEngineArgs = engine_arguments
        # Under any other policy, vLLM may refuse a request that has a priority.
        self._has_priorities = self.vllm_engine_config.get("scheduling_policy") == "priority"
        self._untagged, self._llm_engine.generate = self._llm_engine.generate, self._tagged
        self._is_ending = threading.Event()
        threading.Thread(target=self._end_when_dead, args=[self._llm_engine], daemon=True).start()

    def finalize(self) -> None:
        self._is_ending.set()
        super().finalize()

    async def _infer(self, request: Any) -> None:
        await super()._infer(_noted(request))

    # Its name in the backend's releases before embeddings came.
    async def _generate(self, request: Any) -> None:
        await super()._generate(_noted(request))

    async def _tagged(self, *given: Any, **named: Any) -> AsyncIterator[Any]:
        priority = {"priority": _priority.get()} if self._has_priorities else {}
        try:
            async for output in self._untagged(*given, **named | priority):
                yield output
        except Exception as error:
            if self._llm_engine.errored:
                raise RuntimeError("vLLM's engine has died [unavailable]") from error
            # vLLM wraps an error that it did not expect, and has changed the class of those that it does.
            cause = error if str(error) else error.__cause__ or error
            if not any(kind.__name__ in ("ValueError", "VLLMClientError") for kind in type(cause).__mro__):
                raise
            is_too_long = any(words in str(cause) for words in ("model length", "context length"))
            raise ValueError(
                f"{cause} [{'context_length_exceeded' if is_too_long else 'invalid'}]"
            ) from error

    def _end_when_dead(self, engine: Any) -> None:
        """Watched all the time, or an idle replica would stay ready with no engine."""
        while not self._is_ending.wait(_WATCH_S):
            # The requests that were open get a moment to be told.
            if engine.errored and not self._is_ending.wait(_WATCH_S):
                os._exit(1)


def _explain_bad_sampling() -> None:
    """The backend logs why it cannot read sampling parameters, and then fails on the None that it made."""
    if not (kind := getattr(sys.modules.get("utils.vllm_backend_utils"), "TritonSamplingParams", None)):
        return
    read = kind.from_dict

    def from_dict(written: str, _logger: Any) -> Any:
        said: list[str] = []
        if (parameters := read(written, SimpleNamespace(log_error=said.append))) is None:
            cause = "".join(said).partition("exception: ")[2] or "they cannot be read"
            raise ValueError(f"bad sampling parameters: {cause} [invalid]")
        return parameters

    kind.from_dict = staticmethod(from_dict)


def _noted(request: Any) -> Any:
    """Each request has a task, and so a context, of its own. In vLLM too, a lower number goes first."""
    asked = json.loads(request.parameters() or "{}").get("headway_priority")
    _priority.set(asked if type(asked) is int else 1)
    return request
