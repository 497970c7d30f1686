"""The requests that one policy chooses from, and the account of the KV cache that they hold."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

from control_plane.scheduling.steps.step import Request

by_rank = attrgetter("rank")


@dataclass(slots=True)
class Pool:
    decoding: list[Request] = field(default_factory=list)
    # Admitted, with a prompt to finish. An evicted request's prompt includes its answer so far.
    prefilling: list[Request] = field(default_factory=list)
    waiting: list[Request] = field(default_factory=list)  # by rank

    def __len__(self) -> int:
        return len(self.decoding) + len(self.prefilling) + len(self.waiting)

    def first_waiting_from(self, rank: tuple[float, ...]) -> Request | None:
        index = bisect_left(self.waiting, rank, key=by_rank)
        return self.waiting[index] if index < len(self.waiting) else None

    @property
    def running(self) -> list[Request]:
        return self.decoding + self.prefilling

    def enqueue(self, request: Request, rank: tuple[float, ...]) -> None:
        request.rank = (*rank, request.number)
        insort(self.waiting, request, key=by_rank)

    def rerank(self, request: Request, rank: tuple[float, ...]) -> None:
        if request.reserved:
            request.rank = (*rank, request.number)
        else:
            self.remove(request)
            self.enqueue(request, rank)

    def remove(self, request: Request) -> None:
        if not request.reserved:
            del self.waiting[bisect_left(self.waiting, request.rank, key=by_rank)]
        else:
            (self.prefilling if request in self.prefilling else self.decoding).remove(request)


class KvLedger:
    """In tokens. A request holds what it reserved, or what it has grown to."""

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
