"""The `Runtime` that runs a step in C, over paged KV."""

import weakref
from array import array
from collections.abc import Hashable, Sequence
from ctypes import CDLL
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.runtimes.memory import kv_budget
from control_plane.engine.runtimes.native.library import Step, open_library
from control_plane.engine.runtimes.native.packing import PackedModel, aligned
from control_plane.engine.runtimes.native.pages import Page, PagePool
from control_plane.engine.runtimes.native.weights import find_weights
from control_plane.engine.runtimes.protocol import Draw, KvBlock, LoadedRuntime, SequenceChunk
from control_plane.errors import HeadwayError
from control_plane.machine import usable_cores
from control_plane.model_contract.manifest import ONNX_FILE, DecoderShape, Manifest
from control_plane.model_contract.parameters import BLOCK_TOKENS, LlmSettings
from control_plane.scheduling.steps.step import slots_for

# A longer step runs in parts, which bounds its buffers. Reading the weights again costs each part little.
_MAX_ROWS = 576


def load_native_runtime(
    folder: Path, manifest: Manifest, settings: LlmSettings, threads: int, instances: int
) -> LoadedRuntime:
    assert manifest.decoder
    shape = replace(manifest.decoder, kv_item_bytes=4 if manifest.precision == "fp32" else 2)
    context_tokens, slots = settings.context_tokens(manifest), slots_for(settings.max_running_requests)
    runtime = NativeRuntime(open_library(settings.kernels), folder, shape, context_tokens, threads)
    kv_tokens, warm_tokens = kv_budget(settings, shape, context_tokens, runtime.page_bytes, instances)
    runtime.reserve_pages(kv_tokens // BLOCK_TOKENS + slots, warm_tokens * slots // 2 // BLOCK_TOKENS)
    return LoadedRuntime(runtime, settings.step_limits(kv_tokens, context_tokens, slots), shape)


class NativeRuntime:
    """It can run once `reserve_pages` is called, which can so count the weights as memory in use."""

    def __init__(
        self, library: CDLL, folder: Path, shape: DecoderShape, context_tokens: int, threads: int = 0
    ) -> None:
        weights = find_weights(folder / ONNX_FILE, shape)
        self._library, self._shape, self._embeddings = library, shape, weights.embeddings.map()
        self.page_bytes = BLOCK_TOKENS * shape.kv_bytes_per_token
        self.packed = PackedModel(weights, shape, context_tokens, library.vector_lanes())
        self._workspace = library.open_workspace(self.packed.model, threads or usable_cores(), _MAX_ROWS)
        if not self._workspace:
            raise HeadwayError("the LLM's threads or buffers could not be had: lower intra_op_thread_count")
        weakref.finalize(self, library.close_workspace, self._workspace).atexit = False
        self._pages: dict[Hashable, list[Page]] = {}
        self._page_numbers: dict[Hashable, array[int]] = {}
        self._logits = np.empty((0, self.packed.model.head.outputs), np.float32)

    def reserve_pages(self, pages: int, warm_pages: int = 0) -> None:
        self.pool = PagePool(self.page_bytes, pages, warm_pages)
        self.packed.model.pages = self.pool.address

    def run(self, decodes: Sequence[SequenceChunk], chunks: Sequence[SequenceChunk]) -> NDArray[np.float32]:
        tokens, positions, tables, page_numbers, logit_rows = (array("i") for _ in range(5))
        for owner, own_tokens, position, wants_logits in (*decodes, *chunks):
            tokens.extend(own_tokens)
            positions.extend(range(position, position + len(own_tokens)))
            tables.extend([len(page_numbers)] * len(own_tokens))
            page_numbers.extend(self._pages_for(owner, position + len(own_tokens)))
            if wants_logits:
                logit_rows.append(len(tokens) - 1)
        if len(self._logits) < len(logit_rows):
            self._logits = np.empty((2 * len(logit_rows), self._logits.shape[1]), np.float32)

        rows, wanted, hidden = (
            np.array([tokens, positions, tables]),
            np.array(logit_rows),
            self._embeddings.shape[1],
        )
        most = -(-len(tokens) // -(-len(tokens) // _MAX_ROWS))
        for first in range(0, len(tokens), most):
            part, (low, high) = rows[:, first : first + most], wanted.searchsorted([first, first + most])
            residual = np.zeros((part.shape[1], aligned(hidden)), np.float32)
            residual[:, :hidden] = self._embeddings[part[0]]
            arrays = residual, part[1], part[2], np.asarray(page_numbers), wanted[low:high] - np.int32(first)
            addresses = [each.ctypes.data for each in (*arrays, self._logits[low:])]
            self._library.run_step(self._workspace, Step(*addresses, len(residual), high - low))
        return self._logits[: len(wanted), : self._shape.vocabulary]

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        assert len(draws) <= len(self._logits)
        table, tokens = np.array(draws, np.float64), np.empty(len(draws), np.int32)
        self._library.sample(
            self._workspace, self._logits.ctypes.data, table.ctypes.data, len(draws), tokens.ctypes.data
        )
        return list(tokens.tolist())

    def release(self, owner: Hashable) -> None:
        self._pages.pop(owner, None)
        self._page_numbers.pop(owner, None)

    def save_block(self, owner: Hashable, index: int, recycled: KvBlock | None = None) -> KvBlock:
        return self._pages[owner][index]

    def restore_blocks(self, owner: Hashable, blocks: Sequence[KvBlock]) -> None:
        self._pages[owner] = list(blocks)
        self._page_numbers[owner] = array("i", [page.number for page in blocks])

    def _pages_for(self, owner: Hashable, length: int) -> "array[int]":
        if length > self.packed.model.context_tokens:
            raise HeadwayError(f"{length} tokens are more than the model has positions for")
        if owner not in self._pages:
            self.restore_blocks(owner, [])
        pages, numbers = self._pages[owner], self._page_numbers[owner]
        while len(pages) * BLOCK_TOKENS < length:
            pages.append(self.pool.take())
            numbers.append(pages[-1].number)
        return numbers
