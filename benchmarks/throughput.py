"""Tokens a second beside OpenVINO GenAI, llama.cpp and vLLM, and what int8 costs."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import psutil
import uvloop
from scipy.special import log_softmax
from tokenizers import Tokenizer

from benchmarks import llm_peers
from benchmarks.llm_peers import Measure
from benchmarks.rig import ANALYTICS, Row, Traffic, chat_in, chat_url, triton
from benchmarks.step import load
from control_plane.engine.runtimes.protocol import SequenceChunk
from control_plane.load.driver import Server, closed_loop
from control_plane.load.openai_calls import CompletionMaker
from control_plane.load.schedule import draw_schedule
from control_plane.model_contract.manifest import TOKENIZER_FILE
from control_plane.spec.workload import Workload

# Requests, and the tokens in and out of each.
SHAPES = ((32, 128, 32), (8, 1024, 64))
ROUNDS = 3
_FP32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
_OURS = ("fp32", "int8")
Start = Callable[[], AbstractContextManager[Measure]]


def _at(url: str) -> Measure:
    maker, random = CompletionMaker("chat", Traffic("chat").texts, 2048), np.random.default_rng()

    def measure(requests: int, prompt_tokens: int, output_tokens: int) -> float:
        workload = Workload(prompt_tokens=prompt_tokens, output_tokens=output_tokens)
        calls = maker.calls(draw_schedule(workload, maker.limits, requests, 1, random), random, [ANALYTICS])
        run = uvloop.run(closed_loop(Server(url), calls, requests, send_s=300, limit_s=300))
        assert sum(outcome.tokens for outcome in run.outcomes) == requests * output_tokens
        return requests * (prompt_tokens + output_tokens) / run.seconds

    return measure


@contextmanager
def _headway(precision: str, checkpoint: str) -> Iterator[Measure]:
    with chat_url(chat_in(precision, checkpoint), "--sla=analytics") as url:
        (measure := _at(url))(4, 64, 8)
        yield measure


@contextmanager
def _vllm(checkpoint: str, *flags: str) -> Iterator[Measure]:
    with llm_peers.vllm(checkpoint, *flags) as url:
        yield _at(url)


def _peer_settings(checkpoint: str) -> dict[str, dict[str, Start]]:
    fp32, int8 = (llm_peers.install_openvino(checkpoint, weights) for weights in _OURS)
    q8 = llm_peers.install_llama(checkpoint)
    llama_options = ("-fa on -ub 512", "-fa off -ub 512", "-fa on -ub 128")
    return {
        "llama.cpp Q8_0": {
            words: partial(nullcontext, llm_peers.llama_batched(q8, *words.split()))
            for words in llama_options
        },
        "OpenVINO GenAI fp32": {
            f"{n} tokens a step": partial(llm_peers.openvino, fp32, n, **_FP32) for n in (256, 1024)
        },
        "OpenVINO GenAI int8": {
            f"{n} tokens a step, {name}": partial(llm_peers.openvino, int8, n, **properties)
            for n in (256, 1024)
            for name, properties in (
                ("default precision", {}),
                ("f32 hint", {"INFERENCE_PRECISION_HINT": "f32"}),
            )
        },
        "vLLM": {"bf16, compiled": partial(_vllm, checkpoint, "--dtype=bfloat16", "--no-enforce-eager")},
    }


def throughput(checkpoint: str = "") -> Iterator[Row]:
    """Each peer's settings are chosen for each shape, on a quarter of its requests."""
    with ExitStack() as stack:
        engines: dict[tuple[int, ...], dict[str, tuple[str, Measure]]] = {shape: {} for shape in SHAPES}
        for name, settings in _peer_settings(
            checkpoint or chat_in("fp32").manifest("chat").checkpoint
        ).items():
            stacks = {words: stack.enter_context(ExitStack()) for words in settings}
            measures = {words: stacks[words].enter_context(start()) for words, start in settings.items()}
            for shape in SHAPES:
                pilots = {
                    words: round(measure(shape[0] // 4, *shape[1:])) for words, measure in measures.items()
                }
                engines[shape][name] = (best := max(pilots, key=pilots.get)), measures[best]
                yield {"engine": name, "shape": shape, "pilots": pilots}
            for words in settings.keys() - {own[name][0] for own in engines.values()}:
                stacks[words].close()
        for precision in _OURS:
            measure = stack.enter_context(_headway(precision, checkpoint))
            for own in engines.values():
                own[f"Headway {precision}"] = "config.pbtxt", measure
        for shape, own in engines.items():
            rounds = [{name: measure(*shape) for name, (_, measure) in own.items()} for _ in range(ROUNDS)]
            for name, (words, _) in own.items():
                yield {
                    "shape": shape,
                    "engine": name,
                    "settings": words,
                    "tokens_a_second": median(speeds[name] for speeds in rounds),
                    # Round by round, since neighbours in time share the machine's speed.
                    **{
                        f"{p}_over_it": median(speeds[f"Headway {p}"] / speeds[name] for speeds in rounds)
                        for p in _OURS
                    },
                    "rounds": [round(speeds[name]) for speeds in rounds],
                }


def memory() -> Iterator[Row]:
    """Of the model's process: when loaded, and at its peak over the first shape."""
    for precision, runtime in itertools.product(_OURS, ("onnx", "native")):
        with triton("chat", config_name=None, models=chat_in(precision), runtime=runtime) as server:
            family = psutil.Process().children(recursive=True)
            model = max(family, key=lambda process: process.memory_info().rss)
            loaded_mb = model.memory_info().rss / 1e6
            requests, prompt_tokens, output_tokens = SHAPES[0]
            traffic = Traffic("chat", Workload(prompt_tokens=prompt_tokens, output_tokens=output_tokens))
            calls = traffic.draw(requests)[1]
            uvloop.run(closed_loop(Server(server.grpc_address), calls, requests, send_s=120, limit_s=120))
            peak_kb = Path(f"/proc/{model.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
        yield {
            "precision": precision,
            "runtime": runtime,
            "loaded_mb": loaded_mb,
            "peak_mb": int(peak_kb) * 1024e-6,
        }


def perplexity(checkpoint: str = "") -> Iterator[Row]:
    """On the start of each of the longest topics of Python's own help, in 16 pieces of 256 tokens."""
    results = {}
    for precision in ("fp32", "int8"):
        models = chat_in(precision, checkpoint)
        folder = models.weights_folder("chat")
        tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        texts = [" ".join(topic.split()) for topic in sorted(set(topics.values()), key=len)[-16:]]
        ids = np.array([encoding.ids[:256] for encoding in tokenizer.encode_batch(texts)])
        runner = load(models).runtime
        losses = []
        for position, (tokens, following) in enumerate(itertools.pairwise(ids.T.tolist())):
            logits = runner.run(
                [SequenceChunk(row, [token], position, True) for row, token in enumerate(tokens)], []
            )
            losses.append(-log_softmax(logits, axis=1)[range(len(ids)), following])
        results[precision] = float(np.exp(np.mean(losses)))
    yield {"tokens": np.size(losses), **results, "int8_over_fp32": results["int8"] / results["fp32"]}
