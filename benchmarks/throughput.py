"""Tokens a second at 32 × (128 in, 32 out), beside llama.cpp and OpenVINO GenAI, and what int8 costs."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pydoc_data.topics import topics
from statistics import median

import numpy as np
import uvloop
from scipy.special import log_softmax
from tokenizers import Tokenizer

from benchmarks import llm_peers
from benchmarks.llm_peers import Measure
from benchmarks.rig import Row, Traffic, chat_in, triton
from control_plane.engine.runtimes.onnx import OnnxRuntime
from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.runtimes.protocol import SequenceChunk
from control_plane.load.driver import Server, closed_loop
from control_plane.model_contract.manifest import ONNX_FILE, TOKENIZER_FILE
from control_plane.spec.workload import Workload

SHAPE = (32, 128, 32)
ROUNDS = 3
_FP32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


@contextmanager
def _headway(precision: str) -> Iterator[Measure]:
    with triton("chat", config_name=None, models=chat_in(precision)) as server:

        def measure(requests: int, prompt_tokens: int, output_tokens: int, callers: int = 0) -> float:
            traffic = Traffic("chat", Workload(prompt_tokens=prompt_tokens, output_tokens=output_tokens))
            calls, address = traffic.draw(requests)[1], Server(server.grpc_address)
            run = uvloop.run(closed_loop(address, calls, callers or requests, send_s=120, limit_s=120))
            assert sum(outcome.tokens for outcome in run.outcomes) == requests * output_tokens
            return requests * (prompt_tokens + output_tokens) / run.seconds

        measure(*SHAPE)
        yield measure


def _peer_settings() -> dict[str, dict[str, partial[AbstractContextManager[Measure]]]]:
    checkpoint = chat_in("fp32").manifest("chat").checkpoint
    fp32, int8 = (llm_peers.install_openvino(checkpoint, weights) for weights in ("fp32", "int8"))
    llm_peers.install_llama(checkpoint)
    llama_options = itertools.product(("-fa on", "-fa off"), ("-ub 128", "-ub 512"))
    return {
        "llama.cpp Q8_0": {
            (words := " ".join(option)): partial(nullcontext, llm_peers.llama_batched(*words.split()))
            for option in llama_options
        },
        "OpenVINO GenAI fp32": {
            f"{n} tokens a step": partial(llm_peers.openvino, fp32, n, **_FP32) for n in (256, 1024)
        },
        "OpenVINO GenAI int8": {
            f"{n} tokens a step, {name}": partial(llm_peers.openvino, int8, n, **properties)
            for n in (256, 1024)
            for name, properties in (("default precision", {}), ("f32 hint", _FP32))
        },
    }


def throughput() -> Iterator[Row]:
    with ExitStack() as stack:
        engines, chosen = {}, {}
        for name, settings in _peer_settings().items():
            pilots = {}
            for words, start in settings.items():
                with start() as measure:
                    pilots[words] = round(measure(*SHAPE))
            chosen[name] = max(pilots, key=pilots.get)
            yield {"engine": name, "pilots": pilots}
            engines[name] = stack.enter_context(settings[chosen[name]]())
        ours = {precision: stack.enter_context(_headway(precision)) for precision in ("fp32", "int8")}
        engines |= {f"Headway {precision}": measure for precision, measure in ours.items()}
        engines["Headway fp32, one at a time"] = lambda _, *lengths: ours["fp32"](3, *lengths, 1)
        rounds = [{name: measure(*SHAPE) for name, measure in engines.items()} for _ in range(ROUNDS)]
    for name in engines:
        yield {
            "engine": name,
            "settings": chosen.get(name, "config.pbtxt"),
            "tokens_a_second": median(speeds[name] for speeds in rounds),
            # Round by round, since neighbours in time share the machine's speed.
            **{
                f"{p}_over_it": median(speeds[f"Headway {p}"] / speeds[name] for speeds in rounds)
                for p in ours
            },
            "rounds": [round(speeds[name]) for speeds in rounds],
        }


def perplexity() -> Iterator[Row]:
    """On the start of each of the longest topics of Python's own help, in 16 pieces of 256 tokens."""
    results = {}
    for precision in ("fp32", "int8"):
        models = chat_in(precision)
        folder = models.weights_folder("chat")
        tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        texts = [" ".join(topic.split()) for topic in sorted(set(topics.values()), key=len)[-16:]]
        ids = np.array([encoding.ids[:256] for encoding in tokenizer.encode_batch(texts)])
        runner = OnnxRuntime(open_session(folder / ONNX_FILE), models.manifest("chat").decoder, *ids.shape)
        losses = []
        for position, (tokens, following) in enumerate(itertools.pairwise(ids.T.tolist())):
            logits = runner.run(
                [SequenceChunk(row, [token], position, True) for row, token in enumerate(tokens)], []
            )
            losses.append(-log_softmax(logits, axis=1)[range(len(ids)), following])
        results[precision] = float(np.exp(np.mean(losses)))
    yield {"tokens": np.size(losses), **results, "int8_over_fp32": results["int8"] / results["fp32"]}
