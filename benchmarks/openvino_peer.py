"""Runs in the peers' environment, given a model, a step's tokens and properties as JSON.

For each line "REQUESTS PROMPT OUTPUT", prints tokens a second.
"""

import json
import os
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

scheduler = genai.SchedulerConfig()
scheduler.cache_size = 1
scheduler.enable_prefix_caching = False
scheduler.max_num_batched_tokens = int(sys.argv[2])
threads = {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduler, "CPU", json.loads(sys.argv[3]) | threads)

for line in sys.stdin:
    requests, prompt_tokens, output_tokens = map(int, line.split())
    sampling = genai.GenerationConfig(max_new_tokens=output_tokens, ignore_eos=True)
    prompts = [openvino.Tensor(np.random.randint(100, 20_000, (1, prompt_tokens))) for _ in range(requests)]
    started_at = time.perf_counter()
    results = pipeline.generate(prompts, [sampling] * requests)
    seconds = time.perf_counter() - started_at
    assert all(len(result.m_generation_ids[0]) == output_tokens for result in results)
    print(requests * (prompt_tokens + output_tokens) / seconds, flush=True)
