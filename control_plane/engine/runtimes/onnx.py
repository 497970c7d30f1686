"""The `Runtime` that runs the exported graph on ONNX Runtime.

The graph's linear layers take every token of the step, packed. Attention runs in lanes: lane 0 holds
one token of each decoding slot, and each further lane one prompt chunk. A lane's cache inputs and
outputs are bound to the same part of the pool, so the cache is updated in place.
"""

from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from control_plane.engine.runtimes.kv_pool import GpuKvPool, KvPool
from control_plane.engine.runtimes.memory import fitting_kv_tokens, kv_budget
from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.runtimes.protocol import Draw, KvBlock, LoadedRuntime, SequenceChunk
from control_plane.engine.runtimes.sampling import choose
from control_plane.gpus import affordable_gpu_bytes
from control_plane.model_contract.manifest import ONNX_FILE, DecoderShape, Manifest
from control_plane.model_contract.parameters import BLOCK_TOKENS, MEMORY_HEADROOM, LlmSettings


def load_onnx_runtime(
    folder: Path, manifest: Manifest, settings: LlmSettings, threads: int, instances: int, gpu: int | None
) -> LoadedRuntime:
    """With as much of the wanted KV cache as fits in this instance's share of the memory."""
    shape, context_tokens = manifest.decoder, settings.context_tokens(manifest)
    assert shape
    # A thread that spins loses its turn to any other busy process, and then holds the step up. Only
    # int8's operators are so short that waking a thread for each costs more.
    session = open_session(folder / ONNX_FILE, threads, gpu, spins=manifest.precision == "int8")
    if gpu is None:
        kv_tokens, warm_tokens = kv_budget(
            settings, shape, context_tokens, shape.rounding_bytes_per_slot, instances
        )
    else:
        # Read with the weights loaded, so that they are not counted as free.
        settings = settings.within(
            shape, context_tokens, affordable_gpu_bytes(gpu, MEMORY_HEADROOM) // instances
        )
        affordable = settings.max_running_requests * context_tokens
        kv_tokens, warm_tokens = fitting_kv_tokens(settings, shape, context_tokens, affordable), 0
    limits = settings.step_limits(kv_tokens, context_tokens, shape.chunk_lanes)
    runtime = OnnxRuntime(session, shape, limits.slots, limits.context_tokens, gpu, warm_tokens)
    return LoadedRuntime(runtime, limits, shape)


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
        warm_tokens: int = 0,
    ) -> None:
        self._session, self._shape, self._warm_tokens = session, shape, warm_tokens
        size = shape, slots, context_tokens
        self._pool = KvPool(*size) if gpu is None else GpuKvPool(*size, gpu)
        self._device = ("cpu", 0) if gpu is None else ("cuda", gpu)
        self._slots: dict[Hashable, int] = {}
        self._lengths = [0] * slots
        self._binding = session.io_binding()
        self._bound_spans: dict[int, tuple[int, int]] = {}
        self._logits = np.empty((slots + shape.chunk_lanes, shape.vocabulary), np.float32)

    def run(self, decodes: Sequence[SequenceChunk], chunks: Sequence[SequenceChunk]) -> NDArray[np.float32]:
        tokens = [decode.tokens[0] for decode in decodes]
        logit_rows = list(range(len(decodes)))
        # The operator asks that an idle entry keep the last position that it has.
        idle_positions = np.maximum(np.array(self._lengths, np.int32) - 1, 0)

        slots = [self._slot(decode.owner, decode.position + 1) for decode in decodes]
        first = min(slots, default=0)
        span = max(slots, default=0) - first + 1
        # Where each packed token lies among the lanes' outputs, laid end to end.
        attention_rows = [slot - first for slot in slots]
        rows = np.zeros((span, 1), np.int64)
        last_positions, counts = idle_positions[first : first + span].copy(), np.zeros(span, np.int32)
        rows[attention_rows, 0] = logit_rows
        last_positions[attention_rows] = [decode.position for decode in decodes]
        counts[attention_rows] = 1
        inputs = self._lane(0, (first, span), rows, last_positions, counts)

        lane_start = span
        for lane, chunk in enumerate(chunks, 1):
            count = len(chunk.tokens)
            inputs |= self._lane(
                lane,
                (self._slot(chunk.owner, chunk.position + count), 1),
                np.arange(len(tokens), len(tokens) + count)[None],
                np.array([chunk.position + count - 1], np.int32),
                np.array([count], np.int32),
            )
            tokens += chunk.tokens
            attention_rows += range(lane_start, lane_start + count)
            lane_start += count
            if chunk.wants_logits:
                logit_rows.append(len(tokens) - 1)
        for lane in range(len(chunks) + 1, self._shape.chunk_lanes + 1):
            bound = self._bound_spans.get(lane, (0, 1))
            last = idle_positions[bound[0] : bound[0] + 1]
            inputs |= self._lane(lane, bound, np.zeros((1, 1), np.int64), last, np.zeros(1, np.int32))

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

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        return list(map(choose, self._logits, draws))

    def release(self, owner: Hashable) -> None:
        if (slot := self._slots.pop(owner, None)) is not None:
            self._pool.give_back(slot, keep_pages=self._lengths[slot] <= self._warm_tokens)
            self._lengths[slot] = 0

    def save_block(self, owner: Hashable, index: int, recycled: KvBlock | None = None) -> KvBlock:
        dims = 2 * self._shape.layers, self._shape.kv_heads, BLOCK_TOKENS, self._shape.head_size
        # A recycled block's memory is paged in already.
        block = np.empty(dims, self._pool.dtype) if recycled is None else recycled
        self._pool.copy(self._slots[owner], index * BLOCK_TOKENS, block, into_slot=False)
        return block

    def restore_blocks(self, owner: Hashable, blocks: Sequence[KvBlock]) -> None:
        slot = self._slot(owner, len(blocks) * BLOCK_TOKENS)
        for index, block in enumerate(blocks):
            self._pool.copy(slot, index * BLOCK_TOKENS, block, into_slot=True)

    def _slot(self, owner: Hashable, length: int) -> int:
        """The owner's, which is about to hold this many tokens."""
        if (slot := self._slots.get(owner)) is None:
            slot = self._slots[owner] = self._pool.take()
        self._lengths[slot] = length
        return slot

    def _lane(
        self, lane: int, span: tuple[int, int], rows: NDArray[Any], last: NDArray[Any], counts: NDArray[Any]
    ) -> dict[str, NDArray[Any]]:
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
            f"last_positions.{lane}": last,
            f"counts.{lane}": counts,
            f"longest.{lane}": np.array([last.max() + 1], np.int32),
        }
