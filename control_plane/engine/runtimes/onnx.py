"""Runs one step of the exported decoder over the KV pool.

The graph's linear layers take every token of the step, packed. Attention runs in lanes: lane 0 holds
one token of each decoding slot, and each further lane one prompt chunk. A lane's cache inputs and
outputs are bound to the same part of the pool, so the cache is updated in place.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from control_plane.engine.runtimes.kv_pool import Cache, GpuKvPool, KvPool
from control_plane.model_contract.manifest import DecoderShape


class SequenceChunk(NamedTuple):
    """The next tokens of one sequence."""

    owner: Hashable
    tokens: Sequence[int]
    position: int
    wants_logits: bool


def cache_names(lane: int, layers: int) -> list[str]:
    return [f"{part}.{layer}.{lane}" for layer in range(layers) for part in ("key", "value")]


class OnnxRuntime:
    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        shape: DecoderShape,
        slots: int,
        context_tokens: int,
        gpu: int | None = None,
    ) -> None:
        self._session = session
        self._shape = shape
        self._pool = (
            KvPool(shape, slots, context_tokens)
            if gpu is None
            else GpuKvPool(shape, slots, context_tokens, gpu)
        )
        self._device = ("cpu", 0) if gpu is None else ("cuda", gpu)
        self._slots: dict[Hashable, int] = {}
        self._binding = session.io_binding()
        self._bound_spans: dict[int, tuple[int, int]] = {}
        self._logits = np.empty((slots + shape.chunk_lanes, shape.vocabulary), np.float32)

    def cache_of(self, owner: Hashable) -> Cache:
        return self._pool.view(self._slot(owner))

    def release(self, owner: Hashable, *, keep_pages: bool = False) -> None:
        if owner in self._slots:
            self._pool.give_back(self._slots.pop(owner), keep_pages=keep_pages)

    def run(self, decodes: Sequence[SequenceChunk], chunks: Sequence[SequenceChunk]) -> NDArray[np.float32]:
        """A row of logits for each feed that wants one, in order, valid until the next run."""
        tokens = [feed.tokens[0] for feed in decodes]
        logit_rows = list(range(len(decodes)))
        inputs: dict[str, NDArray[np.int32 | np.int64]] = {}

        slots = [self._slot(feed.owner) for feed in decodes]
        first = min(slots, default=0)
        span = max(slots, default=0) - first + 1
        # Where each packed token lies among the lanes' outputs, laid end to end.
        attention_rows = [slot - first for slot in slots]
        rows = np.zeros((span, 1), np.int64)
        last_positions, counts = np.zeros(span, np.int32), np.zeros(span, np.int32)
        rows[attention_rows, 0] = logit_rows
        last_positions[attention_rows] = [feed.position for feed in decodes]
        counts[attention_rows] = 1
        inputs |= self._lane(0, (first, span), rows, last_positions, counts)

        lane_start = span
        for lane in range(1, self._shape.chunk_lanes + 1):
            if lane > len(chunks):
                idle = np.zeros(1, np.int32)
                bound = self._bound_spans.get(lane, (0, 1))
                inputs |= self._lane(lane, bound, np.zeros((1, 1), np.int64), idle, idle)
                continue
            feed = chunks[lane - 1]
            count = len(feed.tokens)
            inputs |= self._lane(
                lane,
                (self._slot(feed.owner), 1),
                np.arange(len(tokens), len(tokens) + count)[None],
                np.array([feed.position + count - 1], np.int32),
                np.array([count], np.int32),
            )
            tokens += feed.tokens
            attention_rows += range(lane_start, lane_start + count)
            lane_start += count
            if feed.wants_logits:
                logit_rows.append(len(tokens) - 1)

        inputs["input_ids"] = np.array(tokens, np.int64)
        inputs["attention_rows"] = np.array(attention_rows, np.int64)
        wanted = len(logit_rows)
        # Some CUDA kernels cannot be launched on no rows.
        logit_rows += [0] * (not wanted and self._device[0] == "cuda")
        inputs["logit_rows"] = np.array(logit_rows, np.int64)
        for name, value in inputs.items():
            self._binding.bind_cpu_input(name, value)
        logits = self._logits[: len(logit_rows)]
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, self._logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return logits[:wanted]

    def _slot(self, owner: Hashable) -> int:
        if owner not in self._slots:
            self._slots[owner] = self._pool.take()
        return self._slots[owner]

    def _lane(
        self,
        lane: int,
        span: tuple[int, int],
        rows: NDArray[np.int64],
        last_positions: NDArray[np.int32],
        counts: NDArray[np.int32],
    ) -> dict[str, NDArray[np.int32 | np.int64]]:
        """Points a lane at a span of slots (first, count), and returns its other inputs."""
        if self._bound_spans.get(lane) != span:
            shape = (span[1], *self._pool.slot_shape)
            names = cache_names(lane, self._shape.layers)
            for name, address in zip(names, self._pool.addresses(span[0]), strict=True):
                self._binding.bind_input(f"past.{name}", *self._device, self._pool.dtype, shape, address)
                self._binding.bind_output(f"present.{name}", *self._device, self._pool.dtype, shape, address)
            self._bound_spans[lane] = span
        return {
            f"rows.{lane}": rows,
            f"last_positions.{lane}": last_positions,
            f"counts.{lane}": counts,
            f"longest.{lane}": np.array([last_positions.max() + 1], np.int32),
        }
