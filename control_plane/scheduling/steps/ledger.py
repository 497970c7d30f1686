"""The account of KV cache tokens. A request holds what it reserved, or what it has grown to."""

from control_plane.scheduling.steps.step import Request


class KvLedger:
    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.used_tokens = 0
        self.owners = 0

    @property
    def free_tokens(self) -> int:
        return self.capacity_tokens - self.used_tokens

    def reserve(self, request: Request, tokens: int) -> None:
        assert 0 < tokens <= self.free_tokens and not request.reserved
        request.reserved = tokens
        self.used_tokens += tokens
        self.owners += 1

    def grow(self, tokens: int) -> None:
        assert tokens <= self.free_tokens
        self.used_tokens += tokens

    def release(self, request: Request) -> None:
        if request.reserved:
            self.used_tokens -= held_tokens(request)
            self.owners -= 1
            request.reserved = 0


def held_tokens(request: Request) -> int:
    return max(request.reserved, request.computed)
