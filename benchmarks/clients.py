"""GuideLLM, `vllm bench serve`, LangChain and LiteLLM against the gateway, each installed apart from it."""

import json
import os
import shutil
import sys
import wave
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.llm_peers import HOME, run
from benchmarks.rig import RESULTS, Row, gateway, headway_json, repository, triton
from benchmarks.vllm.rig import install as install_vllm
from tests.support.vllm import vllm_program

_OWN = HOME / "clients"
_RATE_RPS, _SECONDS, _ROUNDS = 1, 15, 3
_PROMPT_TOKENS, _OUTPUT_TOKENS = 128, 32


def _install() -> None:
    lock = Path(__file__).with_name("clients.lock")
    if not ((installed := _OWN / lock.name).exists() and installed.read_text() == lock.read_text()):
        run(sys.executable, "-m", "venv", "--clear", _OWN)
        run(_OWN / "bin/pip", "install", "--no-compile", "--no-deps", "-r", lock)
        shutil.copy(lock, installed)


def _guidellm(url: str, backend: str, seconds: int) -> tuple[float, float]:
    """Its median TTFT and TPOT. It calls the latter the inter-token latency."""
    options = {
        "backend": f"kind=openai_http,target={url}{backend}",
        "tokenizer": f"kind=hf_auto,model={repository().manifest('chat').checkpoint}",
        "profile": f"kind=constant,rate={_RATE_RPS}",
        "constraint": f"kind=max_requests,count={seconds * _RATE_RPS}",
        "data": f"kind=synthetic_text,prompt_tokens={_PROMPT_TOKENS},output_tokens={_OUTPUT_TOKENS}",
        "output": f"kind=json,path={RESULTS / 'guidellm.json'}",
    }
    run(
        _OWN / "bin/guidellm",
        "run",
        "--disable-console",
        *(f"--{key}={value}" for key, value in options.items()),
    )
    metrics = json.loads((RESULTS / "guidellm.json").read_text())["benchmarks"][0]["metrics"]
    assert metrics["request_totals"]["successful"] == seconds * _RATE_RPS, metrics["request_totals"]
    ttft, tpot = (
        metrics[name]["successful"]["median"] for name in ("time_to_first_token_ms", "inter_token_latency_ms")
    )
    return ttft, tpot


def _sweep(url: str) -> tuple[float, float]:
    workload = {"arrivals": "constant", "prompt_tokens": _PROMPT_TOKENS, "output_tokens": _OUTPUT_TOKENS}
    (path := RESULTS / "constant.json").write_text(json.dumps(workload))
    load = (
        f"--rate={_RATE_RPS}",
        f"--duration={_SECONDS}s",
        f"--workload={path}",
        f"--output={RESULTS / 'sweeps'}",
    )
    (point,) = headway_json("sweep", f"--url={url}/v1", "--model=chat", "--sla=chat", *load, "--json")[
        "points"
    ]
    return point["latencies_ms"]["ttft_p50"], point["latencies_ms"]["tpot_p50"]


def _vllm_bench(url: str, *options: str) -> int:
    common = "--num-prompts=8", "--max-concurrency=2", "--random-input-len=64", "--random-output-len=8"
    saved = "--save-result", f"--result-dir={RESULTS}", "--result-filename=vllm-bench.json"
    run(vllm_program(), "bench", "serve", f"--base-url={url}", *common, *saved, *options)
    return json.loads((RESULTS / "vllm-bench.json").read_text())["completed"]


def clients() -> Iterator[Row]:
    _install()
    install_vllm()
    # Or LiteLLM would download its list of prices.
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    with wave.open(str(audio := RESULTS / "silence.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(bytes(32_000))
    with (
        triton("chat", config_name=None, also=["embed", "transcribe"], prefix_cache_size="off") as server,
        gateway(behind=server) as front,
    ):
        url, encoder = f"http://{front.http_address}", repository().manifest("embed").checkpoint
        run(_OWN / "bin/python", "-P", Path(__file__).with_name("clients_peer.py"), f"{url}/v1", audio)
        yield {"client": "LangChain and LiteLLM", "passed": True}
        embedding = (
            "--backend=openai-embeddings",
            "--endpoint=/v1/embeddings",
            "--model=embed",
            f"--tokenizer={encoder}",
        )
        for name, options in (("defaults", ()), ("embeddings", embedding)):
            yield {"client": f"vllm bench serve, {name}", "completed_of_8": _vllm_bench(url, *options)}
        yield {"client": "GuideLLM, defaults", "ttft_and_tpot_ms": _guidellm(url, "", 3)}
        rounds = [
            (_guidellm(url, ",request_format=/v1/completions", _SECONDS), _sweep(url)) for _ in range(_ROUNDS)
        ]
    for index, figure in enumerate(("ttft_p50_ms", "tpot_p50_ms")):
        theirs, ours = ([round(pair[side][index], 1) for pair in rounds] for side in (0, 1))
        ratio = median(a / b for a, b in zip(theirs, ours, strict=True))
        yield {"figure": figure, "guidellm": theirs, "sweep": ours, "ratio": ratio}
