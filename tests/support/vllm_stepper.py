"""Drives a scheduler of vLLM's as its engine does, in simulated time and with no model.

It runs in vLLM's Python, and reads a job from each line of its input. A request of a job is its arrival,
its prompt's length, its answer's length and its class. A class has a priority, and may have hints.
"""

import json
import os
import sys
import tempfile
from collections import deque
from pathlib import Path
from types import SimpleNamespace

answers = os.fdopen(os.dup(1), "w")
# vLLM logs to the standard output.
os.dup2(2, 1)

import torch  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.sampling_params import SamplingParams  # noqa: E402
from vllm.v1.core.single_type_kv_cache_manager import register_all_kvcache_specs  # noqa: E402
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec  # noqa: E402
from vllm.v1.outputs import ModelRunnerOutput  # noqa: E402
from vllm.v1.request import Request  # noqa: E402
from vllm.v1.structured_output import StructuredOutputManager  # noqa: E402

from control_plane.vllm import steering  # noqa: E402

BLOCK_TOKENS, CONTEXT_TOKENS, END = 16, 4096, 8
clock = SimpleNamespace(now=0.0)
steering.time = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)


def make_scheduler(job, folder):
    config = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        dtype="float32",
        enforce_eager=True,
        enable_prefix_caching=False,
        enable_chunked_prefill=True,
        max_model_len=CONTEXT_TOKENS,
        max_num_seqs=job["sequences"],
        max_num_batched_tokens=job["step_tokens"],
        scheduling_policy=job["policy"],
        scheduler_cls=job.get("scheduler_cls"),
    ).create_engine_config()
    # A CPU build turns this off, and a GPU's has it on.
    config.scheduler_config.async_scheduling = job["overlaps"]
    config.cache_config.block_size = BLOCK_TOKENS
    config.cache_config.num_gpu_blocks = blocks = job["kv_tokens"] // BLOCK_TOKENS
    register_all_kvcache_specs(config)
    spec = FullAttentionSpec(block_size=BLOCK_TOKENS, num_kv_heads=1, head_size=64, dtype=torch.float32)
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(blocks, [], [KVCacheGroupSpec(["layer"], spec)]),
        structured_output_manager=StructuredOutputManager(config),
        block_size=BLOCK_TOKENS,
    )


def step_s(cost, scheduler, output):
    decodes = context = attention = 0
    for name, tokens in output.num_scheduled_tokens.items():
        request = scheduler.requests[name]
        if tokens == 1 and request.num_computed_tokens > request.num_prompt_tokens:
            decodes, context = decodes + 1, context + request.num_computed_tokens - 1
        else:
            attention += tokens * request.num_computed_tokens
    extras_s = decodes * cost["decode_s"] + context * cost["context_s"] + attention * cost["attention_s"]
    return (
        cost["by_tokens"][output.total_num_scheduled_tokens] + extras_s
        if output.num_scheduled_tokens
        else 0.0
    )


def sample(request, output_tokens):
    """An answer ends by a token, so that the scheduler cannot know when."""
    generated = request.num_computed_tokens + 1 - request.num_prompt_tokens
    return [] if request.is_prefill_chunk else [END if generated == output_tokens else 7]


def run(job, folder):
    scheduler, waiting, under_way = make_scheduler(job, folder), deque(enumerate(job["requests"])), deque()
    first_at, last_at, tokens = ([0] * len(waiting) for _ in range(3))
    clock.now, busy_until, steps, every = 0.0, 0.0, 0, []
    while (waiting or under_way or scheduler.has_requests()) and steps < job["max_steps"]:
        if not (under_way or scheduler.has_requests()):
            clock.now = max(clock.now, waiting[0][1][0])
        while waiting and waiting[0][1][0] <= clock.now:
            index, (at, prompt_tokens, output_tokens, class_index) = waiting.popleft()
            own = job["classes"][class_index]
            sampling = SamplingParams(
                max_tokens=max(output_tokens, job.get("max_tokens", 0)),
                stop_token_ids=[END],
                extra_args=own.get("hints"),
            )
            every.append(
                Request(str(index), [7] * prompt_tokens, sampling, None, 0, at, priority=own["priority"])
            )
            scheduler.add_request(every[-1])
        if scheduler.has_requests():
            output, steps = scheduler.schedule(), steps + 1
            busy_until = max(busy_until, clock.now) + step_s(job["cost"], scheduler, output)
            names = list(output.num_scheduled_tokens)
            sampled = [sample(scheduler.requests[name], job["requests"][int(name)][2]) for name in names]
            under_way.append(
                (busy_until, output, ModelRunnerOutput(names, {n: i for i, n in enumerate(names)}, sampled))
            )
            if job["overlaps"] and len(under_way) < 2:
                continue
        ends_at, output, computed = under_way.popleft()
        clock.now = max(clock.now, ends_at)
        for outputs in scheduler.update_from_output(output, computed).values():
            for one in outputs.outputs:
                index = int(one.request_id)
                first_at[index], last_at[index] = first_at[index] or clock.now, clock.now
                tokens[index] += len(one.new_token_ids)
    evictions = sum(request.num_preemptions for request in every)
    return {"first_at": first_at, "last_at": last_at, "tokens": tokens, "evictions": evictions}


with tempfile.TemporaryDirectory() as folder:
    shape = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 16}
    kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    Path(folder, "config.json").write_text(
        json.dumps(kind | shape | {"max_position_embeddings": CONTEXT_TOKENS})
    )
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line), folder)), file=answers, flush=True)
