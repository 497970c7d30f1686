"""The LLM's step alone, on each runtime, beside the least time that this machine's limits allow."""

import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.rig import RESULTS, Row, chat_in
from control_plane.engine.runtimes.loading import load_runtime
from control_plane.engine.runtimes.native.library import runnable_kernels
from control_plane.engine.runtimes.native.weights import find_weights
from control_plane.engine.runtimes.protocol import LoadedRuntime, SequenceChunk
from control_plane.machine import usable_cores
from control_plane.model_contract.manifest import ONNX_FILE
from control_plane.model_contract.parameters import LlmSettings
from control_plane.processes import Child
from control_plane.triton.repository import Repository

ROUNDS = 3


class Shape(NamedTuple):
    requests: int
    tokens: int  # of each
    position: int
    repeats: int


SHAPES = {
    "one decode": Shape(1, 1, 144, 15),
    "32 decodes at 144 tokens": Shape(32, 1, 144, 5),
    "8 decodes at 1,056 tokens": Shape(8, 1, 1056, 5),
    "three prompts of 128": Shape(3, 128, 0, 1),
    "512 tokens of a prompt, after 512": Shape(1, 512, 512, 1),
}


class Limits(NamedTuple):
    fp32_ops: float
    int8_ops: float
    read_bytes: float

    @classmethod
    def measure(cls) -> "Limits":
        program, source = RESULTS / "limits", Path(__file__).with_name("limits.c")
        options = ["-O2", "-march=native", "-fopenmp", "-Wall", "-Werror"]
        subprocess.run(["cc", *options, "-o", program, source], check=True)
        return cls(*map(float, subprocess.check_output([program, str(usable_cores())]).split()))


def load(models: Repository, **parameters: str) -> LoadedRuntime:
    folder, manifest = models.weights_folder("chat"), models.manifest("chat")
    return load_runtime(folder, manifest, LlmSettings.read(parameters), 0, 1, None, sys.exit)


def _least_s(models: Repository, native: LoadedRuntime, shape: Shape, limits: Limits) -> float:
    """The products and attention each take the longer of their arithmetic and their reading."""
    weights = find_weights(models.weights_folder("chat") / ONNX_FILE, native.shape)
    sizes = [math.prod(linear.weights.shape) for layer in weights.layers for linear in layer.linears]
    # Past the last layer's keys and values, only one row of each request is computed.
    every_row, last_row = sum(sizes[:-4]), sum(sizes[-4:]) + math.prod(weights.head.weights.shape)
    rate = limits.int8_ops if weights.head.scales else limits.fp32_ops
    products_s = 2 * shape.requests * (shape.tokens * every_row + last_row) / rate
    pairs = shape.requests * shape.tokens * (shape.position + (shape.tokens + 1) / 2)
    attention_s = 4 * pairs * weights.heads * native.shape.head_size * native.shape.layers / limits.fp32_ops
    kv_bytes = shape.requests * shape.position * native.shape.kv_bytes_per_token
    return max(products_s, native.runtime.packed.weight_bytes / limits.read_bytes) + max(
        attention_s, kv_bytes / limits.read_bytes
    )


def _seconds(
    loaded: dict[str, LoadedRuntime], shape: Shape, after_round: Callable[[], None] = lambda: None
) -> dict[str, list[float]]:
    """A figure for each round. The same step is run again, over a cache that an earlier one filled."""
    tokens = np.random.default_rng(0).integers(100, 20_000, shape.position + shape.tokens).tolist()
    step = [
        SequenceChunk(owner, tokens[shape.position :], shape.position, True)
        for owner in range(shape.requests)
    ]
    arguments, rounds = (step, []) if shape.tokens == 1 else ([], step), {name: [] for name in loaded}
    for runtime, _, _ in loaded.values():
        for owner in range(shape.requests * bool(shape.position)):
            runtime.run([], [SequenceChunk(owner, tokens[: shape.position], 0, False)])
        runtime.run(*arguments)
    for _ in range(ROUNDS):
        for name, (runtime, _, _) in loaded.items():
            instants = [time.perf_counter()]
            for _ in range(shape.repeats):
                runtime.run(*arguments)
                instants.append(time.perf_counter())
            rounds[name].append(float(np.median(np.diff(instants))))
        after_round()
    for runtime, _, _ in loaded.values():
        for owner in range(shape.requests):
            runtime.release(owner)
    return rounds


def step() -> Iterator[Row]:
    """The limits are measured in every round, since a shared machine's move as much as its steps do."""
    limits: list[Limits] = []
    for precision in ("fp32", "int8"):
        models, (best, *others) = chat_in(precision), runnable_kernels()
        loaded = {"onnx": load(models, runtime="onnx"), best: load(models)}
        for name, shape in SHAPES.items():
            # Filling a long cache would take the slower kernels minutes.
            slower = {each: load(models, kernels=each) for each in others if name in list(SHAPES)[::3]}
            rounds = _seconds(slower | loaded, shape, lambda: limits.append(Limits.measure()))
            least_s = [_least_s(models, loaded[best], shape, each) for each in limits[-ROUNDS:]]
            yield {
                "precision": precision,
                "step": name,
                **{f"{runtime}_ms": 1e3 * median(own) for runtime, own in rounds.items()},
                "times_onnx_speed": median(np.divide(rounds["onnx"], rounds[best])),
                "share_of_limit": median(np.divide(least_s, rounds[best])),
            }
    for name, rates in zip(Limits._fields, np.transpose(limits) / 1e9, strict=True):
        yield {"limit": name, "median_giga": median(rates), "least": min(rates), "most": max(rates)}


def beside_busy() -> Iterator[Row]:
    """A process that never rests is owed a core, so the step may slow by as much as losing one would."""
    for precision in ("fp32", "int8"):
        loaded = {runtime: load(chat_in(precision), runtime=runtime) for runtime in ("onnx", "native")}
        for name, shape in list(SHAPES.items())[::3]:
            alone = _seconds(loaded, shape)
            with Child([sys.executable, "-c", "while True: pass"]):
                beside = _seconds(loaded, shape._replace(repeats=2 * shape.repeats))
            slowdowns = {f"{each}_slowdown": median(beside[each]) / median(alone[each]) for each in loaded}
            yield {"precision": precision, "step": name, **slowdowns}
