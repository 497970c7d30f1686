"""Each model's recent requests."""

import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from operator import attrgetter

from control_plane.scheduling.control.observations import RequestRecord

MAX_KEPT, KEPT_S = 20_000, 300.0
# A model, and whether the requests were turned away before its queue. Those say nothing of its load, and
# a flood of them must not crowd out the ones that do.
Log = tuple[str, bool]


class RecentRequests:
    def __init__(self) -> None:
        self._logs: defaultdict[Log, deque[RequestRecord]] = defaultdict(lambda: deque(maxlen=MAX_KEPT))

    def take(self) -> dict[Log, deque[RequestRecord]]:
        """All that it has, which it then forgets."""
        taken = dict(self._logs)
        self._logs.clear()
        return taken

    def extend(self, log: Log, records: Sequence[RequestRecord]) -> None:
        """With a worker's, which may be up to one report's time out of order."""
        self._logs[log].extend(records[:-1])
        if records:
            self.note(log[0], records[-1], was_turned_away=log[1])

    def note(self, model: str, record: RequestRecord, *, was_turned_away: bool = False) -> None:
        kept = self._logs[model, was_turned_away]
        kept.append(record)
        while kept[0].ended_at < record.ended_at - KEPT_S:
            kept.popleft()

    def ended_since(
        self, model: str, since: float, limit: int = MAX_KEPT, *, with_turned_away: bool = False
    ) -> list[RequestRecord]:
        """The newest first."""
        newest: Iterator[RequestRecord] = reversed(self._logs[model, False])
        if with_turned_away and (others := self._logs[model, True]) and others[-1].ended_at >= since:
            newest = iter(heapq.merge(newest, reversed(others), key=attrgetter("ended_at"), reverse=True))
        return list(itertools.takewhile(lambda one: one.ended_at >= since, itertools.islice(newest, limit)))
