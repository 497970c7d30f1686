"""Drives a runtime through mixed steps. As a program, it does so for each kernel of a given build."""

import random
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from control_plane.engine.runtimes.native.library import open_library
from control_plane.engine.runtimes.native.runtime import NativeRuntime
from control_plane.engine.runtimes.protocol import Draw, SequenceChunk
from control_plane.model_contract.manifest import Manifest
from control_plane.native_build import FOLDER, runnable_kernels

SEQUENCES = np.random.default_rng(0).integers(2, 250, (3, 83)).tolist()


def open_native(folder, kernels="auto", threads=2, context_tokens=83, build=FOLDER):
    manifest = Manifest.read(folder)
    shape = replace(manifest.decoder, kv_item_bytes=4 if manifest.precision == "fp32" else 2)
    runtime = NativeRuntime(open_library(kernels, build), folder, shape, context_tokens, threads)
    runtime.reserve_pages(4 * (context_tokens // 16 + 1))
    return runtime


def logits_by_place(runtime, seed, sequences=SEQUENCES):
    """Cuts the sequences into seeded chunks and decodes. Keys are a sequence's number and a position."""
    dice, done, found = random.Random(seed), [0] * len(sequences), {}
    while left := [row for row, tokens in enumerate(sequences) if done[row] < len(tokens)]:
        decodes, chunks = [], []
        for row in dice.sample(left, dice.randint(1, len(left))):
            tokens = sequences[row][done[row] : done[row] + dice.choice([1, 1, 1, 1, 2, 3, 5, 7, 13, 30])]
            wanted = len(tokens) == 1 or done[row] + len(tokens) == len(sequences[row]) or dice.random() < 0.7
            (decodes if len(tokens) == 1 else chunks).append(SequenceChunk(row, tokens, done[row], wanted))
            done[row] += len(tokens)
        places = [(each.owner, done[each.owner] - 1) for each in decodes + chunks if each.wants_logits]
        found.update(zip(places, runtime.run(decodes, chunks).copy(), strict=True))
        tokens = runtime.sample([Draw(0.8, 20, 0.9, dice.random())] * len(places))
        assert all(
            token in np.argsort(-found[place])[:20] for place, token in zip(places, tokens, strict=True)
        )
    for row in range(len(sequences)):
        runtime.release(row)
    return found


if __name__ == "__main__":
    build, *folders = map(Path, sys.argv[1:])
    for kernels in runnable_kernels(build):
        for folder in folders:
            print(kernels, len(logits_by_place(open_native(folder, kernels, 3, build=build), 0)))
