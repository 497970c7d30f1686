"""The keys and values of recent prompts and answers, so that a prompt's known start is not computed again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from control_plane.engine.runtimes.protocol import KvBlock, Runtime
from control_plane.model_contract.parameters import BLOCK_TOKENS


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
        self._blocks: OrderedDict[bytes, KvBlock] = OrderedDict()  # least recently used first

    @property
    def used_tokens(self) -> int:
        return len(self._blocks) * BLOCK_TOKENS

    def find(self, keys: list[bytes]) -> list[KvBlock]:
        found = []
        for key in keys:
            if (block := self._blocks.get(key)) is None:
                break
            found.append(block)
        self._touch(keys[: len(found)])
        return found

    def store(self, keys: list[bytes], runtime: Runtime, owner: Hashable, room_tokens: int) -> None:
        room_tokens = min(room_tokens, self.capacity_tokens)
        keys = keys[: room_tokens // BLOCK_TOKENS]
        known = len(self.find(keys))
        dropped = self.shrink_to(room_tokens - (len(keys) - known) * BLOCK_TOKENS)
        for index in range(known, len(keys)):
            self._blocks[keys[index]] = runtime.save_block(owner, index, dropped.pop() if dropped else None)
        self._touch(keys)

    def shrink_to(self, tokens: int) -> list[KvBlock]:
        dropped = []
        while self.used_tokens > max(tokens, 0):
            dropped.append(self._blocks.popitem(last=False)[1])
        return dropped

    def _touch(self, keys: list[bytes]) -> None:
        # Backwards, so that a block never outlasts the one before it, without which it is of no use.
        for key in reversed(keys):
            self._blocks.move_to_end(key)
