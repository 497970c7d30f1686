"""The account of KV cache tokens."""

from collections.abc import Hashable


class KvLedger:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.used_tokens = 0
        self._held: dict[Hashable, int] = {}

    @property
    def owners(self) -> int:
        return len(self._held)

    def fits(self, tokens: int) -> bool:
        return self.used_tokens + tokens <= self.capacity_tokens

    def reserve(self, owner: Hashable, tokens: int) -> None:
        assert self.fits(tokens) and owner not in self._held
        self._held[owner] = tokens
        self.used_tokens += tokens

    def release(self, owner: Hashable) -> None:
        self.used_tokens -= self._held.pop(owner, 0)
