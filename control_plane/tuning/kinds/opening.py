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
