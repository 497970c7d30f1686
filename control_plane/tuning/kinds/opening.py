"""Opens a job's model for measurement, and says what is being measured."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from control_plane.triton.configs import Engine, engine_of, has_vllm_wrapper
from control_plane.tuning.budget import Budget
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.batcher.live import LiveBatcher
from control_plane.tuning.kinds.external_llm.live import LiveExternalLlm
from control_plane.tuning.kinds.llm.live import LiveLlm
from control_plane.tuning.live.deployment import deployment_for
from control_plane.tuning.live.live_model import LiveModel, load_timeout_s
from control_plane.tuning.result import Setup, TrafficFacts

_SAMPLE = 20_000


@contextmanager
def opened(job: Job, budget: Budget, *, bare: bool = False) -> Iterator[LiveModel[Any]]:
    with closing(deployment_for(job)) as live:
        parts = live.inspect(job.model, load_timeout_s(job.request.load_timeout_s, budget))
        config = parts.served[job.model]
        is_decoder = engine_of(config) is Engine.DECODER
        # Without the wrapper, vLLM's settings are in model.json, where a tuned config cannot reach them.
        if has_vllm_wrapper(config) or (is_decoder and job.request.black_box):
            yield LiveExternalLlm(live, parts, bare=bare)
        else:
            yield (LiveLlm if is_decoder else LiveBatcher)(live, parts, bare=bare)


def setup_of(job: Job, live_model: LiveModel[Any] | None, report_name: str) -> Setup:
    """Without a live_model, of a model that could not be opened."""
    workload, trace = job.workload, job.workload.replay
    prompt_tokens = output_tokens = None
    if live_model and live_model.maker.has_tokens:
        sample = live_model.draw(len(trace) if trace else _SAMPLE)
        prompt_tokens, output_tokens = float(sample.prompt_tokens.mean()), float(sample.output_tokens.mean())
    elif trace and trace.prompt_tokens is not None:
        prompt_tokens = float(trace.prompt_tokens.mean())
        output_tokens = 0.0 if trace.output_tokens is None else float(trace.output_tokens.mean())
    traffic = TrafficFacts(
        workload.description if prompt_tokens or trace else f"{workload.arrivals} arrivals",
        bool(live_model and live_model.maker.streams),
        prompt_tokens,
        output_tokens,
        trace.rate_rps if trace else None,
        trace.peak_factor if trace and trace.rate_rps else None,
    )
    return Setup(
        job.model,
        job.request.sla_mix.name,
        live_model.mix if live_model else job.request.sla_mix.mix(job.model, streaming=False),
        traffic,
        job.hardware,
        job.cores,
        live_model.triton_version if live_model else "",
        job.folder(job.model) / "reports" / report_name,
    )


def notes_of(job: Job, live_model: LiveModel[Any] | None) -> list[str]:
    trace = job.workload.replay
    return list(dict.fromkeys([*(trace.notes if trace else ()), *(live_model.notes if live_model else ())]))
