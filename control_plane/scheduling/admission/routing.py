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

from control_plane.scheduling.admission.request import OUTPUT_TOKEN_WORK, QueuedRequest

_REMEMBERED_BLOCKS = 8192
# A decode also reads its context, and this many tokens of that cost about what a prompt token does.
_CONTEXT_TOKENS_A_WORK = 256
_RETRY_SHARE, _MAX_SAVED_RETRIES = 0.2, 1000


class ReplicaLoad:
    """What one gateway has in flight on one model of one replica."""

    def __init__(self, limit_rows: int) -> None:
        self.limit_rows = limit_rows
        self.rows = 0
        self.work = 0.0
        self.sent_at = -math.inf
        # When it last answered, or was last given work while idle.
        self.heard_at = 0.0
        self.unanswered: dict[QueuedRequest, None] = {}  # an ordered set
        self._owed_work_a_second = 0.0
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def add(self, ticket: QueuedRequest, now: float) -> None:
        if not self.rows:
            self.heard_at = now
        self.rows += ticket.rows
        self.work += ticket.work
        self.sent_at = now
        self.unanswered[ticket] = None
        self._owed_work_a_second += _owed_work_a_second(ticket)
        # Backwards, so that a block never outlasts the one before it.
        for key in reversed(ticket.prefix_keys):
            self._blocks[key] = None
            self._blocks.move_to_end(key)
        while len(self._blocks) > _REMEMBERED_BLOCKS:
            self._blocks.popitem(last=False)

    def answered(self, ticket: QueuedRequest, now: float) -> None:
        self.unanswered.pop(ticket, None)
        self.heard_at = now

    def remove(self, ticket: QueuedRequest) -> None:
        self.unanswered.pop(ticket, None)
        self.rows -= ticket.rows
        self.work -= ticket.work
        self._owed_work_a_second -= _owed_work_a_second(ticket)
        if not self.rows:
            # Rounding must not break a tie between idle replicas.
            self.work = self._owed_work_a_second = 0.0

    def forget_prefixes(self) -> None:
        self._blocks.clear()

    def cost(self, ticket: QueuedRequest, now: float, *, generates: bool) -> float:
        """The work that stands between this ticket and its target, for each row of capacity."""
        own = ticket.prompt_work * (1 - self._known_share(ticket))
        if not generates or (ttft_s := ticket.first_output_target_s) == math.inf:
            return (self.work + own) / self.limit_rows
        waiting = sum(
            each.prompt_work
            for each in self.unanswered
            # Without a first token to mark its end, a prefill is taken to last as long as it may.
            if each.priority <= ticket.priority and (each.streams or now - each.sent_at < ttft_s)
        )
        return (ttft_s * self._owed_work_a_second + waiting + own) / self.limit_rows

    def _known_share(self, ticket: QueuedRequest) -> float:
        for count, key in enumerate(ticket.prefix_keys):
            if key not in self._blocks:
                return count / len(ticket.prefix_keys)
        return float(bool(ticket.prefix_keys))


def choose_replica(
    loads: Sequence[ReplicaLoad], ticket: QueuedRequest, now: float, *, generates: bool
) -> int:
    def rank(index: int) -> tuple[bool, float, float]:
        load = loads[index]
        is_full = load.rows + ticket.rows > load.limit_rows
        return is_full, load.cost(ticket, now, generates=generates), load.sent_at

    return min(range(len(loads)), key=rank) if len(loads) > 1 else 0


def _owed_work_a_second(ticket: QueuedRequest) -> float:
    return (OUTPUT_TOKEN_WORK + ticket.prompt_work / _CONTEXT_TOKENS_A_WORK) / ticket.tpot_target_s


class RetryBudget:
    """Enough for all that a dying replica holds, and then a fifth of the traffic, so that retries cannot
    turn an outage into an overload."""

    def __init__(self) -> None:
        self.spent = 0
        self._saved = float(_MAX_SAVED_RETRIES)

    @property
    def is_spent(self) -> bool:
        return self._saved < 1

    def earn(self) -> None:
        self._saved = min(self._saved + _RETRY_SHARE, _MAX_SAVED_RETRIES)

    def spend(self) -> None:
        self._saved -= 1
        self.spent += 1
