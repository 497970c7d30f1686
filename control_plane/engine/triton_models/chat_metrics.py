"""The decoder's state on Triton's metrics page, whose own statistics cannot see into a decoupled model."""

import time
from collections.abc import Callable

import triton_python_backend_utils as pb_utils

from control_plane.engine.llm.engine import LlmEngine
from control_plane.engine.triton_models.backend import LoadedModel

# Each update is a call to another process, too slow for every step.
_INTERVAL_S = 0.25
_READINGS: dict[str, tuple[str, Callable[[LlmEngine], float]]] = {
    "steps_total": ("Steps run", lambda d: d.steps_run),
    "full_steps_total": ("Steps that used their whole token budget", lambda d: d.full_steps),
    "step_seconds_total": ("Time spent in steps", lambda d: d.busy_s),
    "step_requests_total": ("Requests in steps, summed over the steps", lambda d: d.step_requests),
    "step_token_budget": ("Most tokens in a step, as now in force", lambda d: d.scheduler.token_budget),
    "step_tokens_total": ("Prompt and decode tokens computed", lambda d: d.tokens_run),
    "evictions_total": ("Requests that lost their cache to more urgent ones", lambda d: d.evictions),
    "running_requests": ("Requests that hold a slot", lambda d: d.scheduler.ledger.owners),
    "waiting_requests": ("Requests that wait for a slot", lambda d: d.scheduler.waiting_count),
    "kv_used_tokens": ("KV cache tokens that requests hold", lambda d: d.scheduler.ledger.used_tokens),
    "kv_capacity_tokens": ("KV cache tokens in all", lambda d: d.scheduler.ledger.capacity_tokens),
    "prefix_cache_tokens": ("Tokens in the prefix cache", lambda d: d.prefixes.used_tokens),
    "cached_tokens_total": ("Prompt tokens that came from the prefix cache", lambda d: d.cached_tokens),
    "context_tokens": ("Most tokens of prompt and answer in one request", lambda d: d.context_tokens),
}


class ChatMetrics:
    def __init__(self, model: LoadedModel, decoder: LlmEngine) -> None:
        self._decoder = decoder
        kinds = pb_utils.MetricFamily
        # A family must outlive its metrics.
        self._families = {
            name: kinds(
                f"headway_llm_{name}", text, kinds.COUNTER if name.endswith("_total") else kinds.GAUGE
            )
            for name, (text, _) in _READINGS.items()
        }
        labels = {"model": model.name, "model_instance": model.instance}
        self._metrics = {name: family.Metric(labels=labels) for name, family in self._families.items()}
        self._published = dict.fromkeys(_READINGS, 0.0)
        self._due_at = 0.0

    def publish(self) -> None:
        if time.monotonic() < self._due_at and not self._decoder.idle:
            return
        self._due_at = time.monotonic() + _INTERVAL_S
        for name, (_, read) in _READINGS.items():
            value = read(self._decoder)
            if value == self._published[name]:
                continue
            if name.endswith("_total"):
                self._metrics[name].increment(value - self._published[name])
            else:
                self._metrics[name].set(value)
            self._published[name] = value

    def close(self) -> None:
        self._metrics.clear()
