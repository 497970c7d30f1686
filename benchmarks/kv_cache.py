"""What the prefix cache saves, and a small KV cache under three times its demand."""

import json
import time
import urllib.request
from collections.abc import Iterator
from statistics import median

import numpy as np
import uvloop

from benchmarks.rig import Row, Traffic, gateway, triton
from control_plane.load.driver import Server, closed_loop
from control_plane.spec.workload import Workload
from control_plane.triton.metrics import model_metrics

CONVERSATIONS, TURNS, QUESTION_TOKENS, ANSWER_TOKENS = 3, 5, 200, 36
KV_TOKENS, SOAK_S = 1024, 600


def _ask(address: str, key: str, messages: list[Row]) -> tuple[float, str, Row]:
    """The TTFT, the answer and its usage."""
    body = {"model": "chat", "messages": messages, "max_tokens": ANSWER_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    headers = {"authorization": f"Bearer {key}"}
    request = urllib.request.Request(
        f"http://{address}/v1/chat/completions", json.dumps(body).encode(), headers
    )
    started_at, ttft_s, text = time.perf_counter(), 0.0, ""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as answer:
        for chunk in (json.loads(line[5:]) for line in answer if line.startswith(b"data: {")):
            # The first chunk, which names the role, is sent with the first token.
            ttft_s = ttft_s or time.perf_counter() - started_at
            text += "".join(choice["delta"]["content"] for choice in chunk["choices"])
    return ttft_s, text, chunk["usage"]


def prefix() -> Iterator[Row]:
    """The uncached turn is the same request from another tenant."""
    texts, random, ratios = Traffic("chat").texts, np.random.default_rng(), []
    config = {"tenants": {key: {"key": key} for key in ("regular", "stranger")}}
    with triton("chat", config_name=None) as server, gateway(behind=server, config=config) as front:
        for _ in range(CONVERSATIONS):
            messages = []
            for turn in range(1, TURNS + 1):
                messages.append(
                    {"role": "user", "content": texts.make(32 if turn == TURNS else QUESTION_TOKENS, random)}
                )
                ttft_s, text, usage = _ask(front.http_address, "regular", messages)
                messages.append({"role": "assistant", "content": text})
            uncached_s, uncached_text, _ = _ask(front.http_address, "stranger", messages[:-1])
            ratios.append(ttft_s / uncached_s)
            yield {
                "prompt_tokens": usage["prompt_tokens"],
                **usage["prompt_tokens_details"],
                "ttft_ms": 1e3 * ttft_s,
                "uncached_ttft_ms": 1e3 * uncached_s,
                "same_output": text == uncached_text,
            }
    yield {"median_ratio": median(ratios)}


def soak() -> Iterator[Row]:
    """Answers are long, so that requests outgrow what they were admitted with and must be evicted."""
    workload = Workload(output_tokens={"median": 64, "p95": 160})
    with triton("chat", config_name=None, kv_cache_size=f"{KV_TOKENS} tokens") as server:
        schedule, calls = Traffic("chat", workload).endless()
        callers = round(3 * KV_TOKENS / (schedule.prompt_tokens + schedule.output_tokens).mean())
        run = uvloop.run(
            closed_loop(Server(server.grpc_address), calls, callers, send_s=SOAK_S, limit_s=SOAK_S + 120)
        )
        time.sleep(1)
        metrics = model_metrics(server.metrics_url, "chat")
    yield {
        "callers": callers,
        "seconds": run.seconds,
        "requests": len(run.outcomes),
        "failed": sum(not outcome.finished for outcome in run.outcomes),
        **{
            name: metrics[f"headway_llm_{name}"]
            for name in ("evictions_total", "kv_used_tokens", "running_requests")
        },
    }
