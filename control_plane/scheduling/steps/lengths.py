"""How long answers turn out to be. A request's max_tokens is only a ceiling, and often a far one."""

from bisect import bisect_left, bisect_right, insort
from collections import deque

from control_plane.scheduling.steps.step import Request

_REMEMBERED = 256


class AnswerLengths:
    def __init__(self) -> None:
        self._recent: deque[int] = deque()
        self._sorted: list[int] = []

    def add(self, tokens: int) -> None:
        self._recent.append(tokens)
        insort(self._sorted, tokens)
        if len(self._recent) > _REMEMBERED:
            del self._sorted[bisect_left(self._sorted, self._recent.popleft())]

    def chance_of_ending(self, request: Request, more_tokens: float) -> float:
        """Within so many more tokens. One made-up answer stands in where few were seen to get this far."""
        if (total := request.generated + more_tokens) >= request.max_output_tokens:
            return 1.0
        shorter = bisect_right(self._sorted, request.generated)
        ended = bisect_right(self._sorted, total) - shorter + more_tokens / total
        return ended / (len(self._sorted) - shorter + 1)

    def most_left(self, request: Request) -> int:
        """The tokens that it could plausibly still generate."""
        longest = self._sorted[-1] if self._sorted else request.max_output_tokens
        return min(max(longest, 2 * request.generated), request.max_output_tokens) - request.generated
