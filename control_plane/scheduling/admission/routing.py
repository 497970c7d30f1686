"""Which replica gets a request.

- An LLM request with a TTFT goes where the prefill admission budget is largest: the prompt tokens that a
  replica could still take within that TTFT, after the steps that its streams need and the prompts that
  wait there (FairBatching, arXiv 2510.14392).
- Any other request goes where the least work is outstanding.
- The part of a prompt that a replica has seen lately costs it nothing, so a conversation stays there.
- A replica that is at its own limit is chosen only if all are. Of equals, the one idle longest is.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

from control_plane.scheduling.admission.bulk import BulkGuard
from control_plane.scheduling.admission.request import OUTPUT_TOKEN_WORK, QueuedRequest

_REMEMBERED_BLOCKS = 8192
# A decode also reads its context, and this many tokens of that cost about what a prompt token does.
_CONTEXT_TOKENS_PER_WORK = 256
_RETRY_SHARE, _MAX_SAVED_RETRIES = 0.2, 1000


class ReplicaLoad:
    """What one gateway has in flight on one model of one replica."""

    def __init__(self, limit_rows: int) -> None:
        self.limit_rows = self.slots = limit_rows
        self.guard = BulkGuard()
        self.rows = 0
        self.work = 0.0
        self.sent_at = -math.inf
        # When it last answered, or was last given work while idle.
        self.heard_at = 0.0
        # When it last showed that it works, and for how long it had left requests waiting before `heard_at`.
        self.alive_at = self._abandoned_s = 0.0
        self.unanswered: dict[QueuedRequest, None] = {}  # an ordered set
        self.calls: dict[object, int] = {}  # each with its rows, in the order sent
        self._owed_work_per_s = 0.0
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, request: QueuedRequest, now: float) -> None:
        if not self.rows:
            self.heard_at = now
        self.rows += request.rows
        self.work += request.work
        self.sent_at = now
        self.unanswered[request] = None
        self._owed_work_per_s += _owed_work_per_s(request)
        # Backwards, so that a block never outlasts the one before it.
        for key in reversed(request.prefix_keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > _REMEMBERED_BLOCKS:
            self._blocks.popitem(last=False)

    def answered(self, request: QueuedRequest, now: float) -> None:
        self.unanswered.pop(request, None)
        self.hear(now)

    def hear(self, at: float) -> None:
        if at > self.alive_at:
            self.alive_at, self._abandoned_s = at, 0.0
            if at > self.heard_at:
                self.heard_at = at

    def silent_s(self, now: float) -> float:
        """For how long requests have waited on it since it last answered."""
        return self._abandoned_s + (now - self.heard_at if self.rows else 0.0)

    def remove(self, request: QueuedRequest, abandoned_at: float | None = None) -> None:
        self.unanswered.pop(request, None)
        self.rows -= request.rows
        self.work -= request.work
        self._owed_work_per_s -= _owed_work_per_s(request)
        if not self.rows:
            # Rounding must not break a tie between idle replicas.
            self.work = self._owed_work_per_s = 0.0
            self._abandoned_s = self._abandoned_s + abandoned_at - self.heard_at if abandoned_at else 0.0

    def forget_prefixes(self) -> None:
        self._blocks.clear()

    def cost(self, request: QueuedRequest, now: float, *, generates: bool) -> float:
        """The work that stands between this request and its target, for each row of capacity."""
        own = request.prompt_work * (1 - self._known_share(request))
        if not generates or (ttft_s := request.first_output_target_s) == math.inf:
            return (self.work + own) / self.limit_rows
        waiting = sum(
            other.prompt_work
            for other in self.unanswered
            # Without a first token to mark its end, a prefill is taken to last as long as it may.
            if other.priority <= request.priority and (other.streams or now - other.sent_at < ttft_s)
        )
        return (ttft_s * self._owed_work_per_s + waiting + own) / self.limit_rows

    def _known_share(self, request: QueuedRequest) -> float:
        for count, key in enumerate(request.prefix_keys):
            if key not in self._blocks:
                return count / len(request.prefix_keys)
        return float(bool(request.prefix_keys))


def choose_replica(
    loads: Sequence[ReplicaLoad], request: QueuedRequest, now: float, *, generates: bool
) -> int:
    def rank(index: int) -> tuple[bool, float, float]:
        load = loads[index]
        is_full = load.rows + request.rows > load.limit_rows
        return is_full, load.cost(request, now, generates=generates), load.sent_at

    return min(range(len(loads)), key=rank) if len(loads) > 1 else 0


def _owed_work_per_s(request: QueuedRequest) -> float:
    return (OUTPUT_TOKEN_WORK + request.prompt_work / _CONTEXT_TOKENS_PER_WORK) / request.tpot_target_s


class RetryBudget:
    """Enough for all that a dying replica holds, and then a fifth of the traffic, so that retries cannot
    turn an outage into an overload."""

    def __init__(self) -> None:
        self.spent = 0
        self._saved = float(_MAX_SAVED_RETRIES)

    @property
    def is_spent(self) -> bool:
        return self._saved < 1

    def earn(self, requests: int = 1) -> None:
        self._saved = min(self._saved + requests * _RETRY_SHARE, _MAX_SAVED_RETRIES)

    def spend(self, requests: int = 1) -> None:
        self._saved -= requests
        self.spent += requests
