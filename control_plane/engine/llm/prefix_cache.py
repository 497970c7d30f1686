"""The keys and values of recent prompts and answers, so that a prompt's known start is not computed again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.runtimes.kv_pool import Cache

BLOCK_TOKENS = 16
Block = NDArray[Any]


def block_keys(tenant: str, tokens: Sequence[int]) -> list[bytes]:
    """One for each whole block. A key stands for the tenant and every token up to its block's end."""
    digest = hashlib.sha256(hashlib.sha256(tenant.encode(errors="surrogatepass")).digest())
    keys = []
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        digest.update(array("q", tokens[end - BLOCK_TOKENS : end]))
        keys.append(digest.digest())
    return keys


class PrefixCache:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self._blocks: OrderedDict[bytes, Block] = OrderedDict()  # least recently used first

    @property
    def used_tokens(self) -> int:
        return len(self._blocks) * BLOCK_TOKENS

    def find(self, keys: list[bytes]) -> list[Block]:
        found = []
        for key in keys:
            if (block := self._blocks.get(key)) is None:
                break
            found.append(block)
        self._touch(keys[: len(found)])
        return found

    def store(self, keys: list[bytes], slot: Cache, room_tokens: int) -> None:
        keys = keys[: min(room_tokens, self.capacity_tokens) // BLOCK_TOKENS]
        known = len(self.find(keys))
        dropped = self.shrink_to(min(room_tokens, self.capacity_tokens) - (len(keys) - known) * BLOCK_TOKENS)
        for index in range(known, len(keys)):
            values = slot[:, :, _span(index)]
            # A dropped block's memory is paged in already.
            self._blocks[keys[index]] = block = (
                dropped.pop() if dropped else np.empty(values.shape, values.dtype)
            )
            block[...] = values
        self._touch(keys)

    def shrink_to(self, tokens: int) -> list[Block]:
        dropped = []
        while self.used_tokens > max(tokens, 0):
            dropped.append(self._blocks.popitem(last=False)[1])
        return dropped

    def _touch(self, keys: list[bytes]) -> None:
        # Backwards, so that a block never outlasts the one before it, without which it is of no use.
        for key in reversed(keys):
            self._blocks.move_to_end(key)


def restore(blocks: list[Block], slot: Cache) -> None:
    for index, block in enumerate(blocks):
        slot[:, :, _span(index)] = block


def _span(index: int) -> slice:
    return slice(index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS)
