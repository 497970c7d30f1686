"""Each model's recent requests."""

import itertools
from collections import defaultdict, deque
from collections.abc import Sequence

from control_plane.scheduling.control.observations import RequestRecord

MAX_KEPT, KEPT_S = 20_000, 300.0


class RecentRequests:
    def __init__(self) -> None:
        self._served: defaultdict[str, deque[RequestRecord]] = defaultdict(lambda: deque(maxlen=MAX_KEPT))

    def take(self) -> dict[str, deque[RequestRecord]]:
        """All that it has, which it then forgets."""
        taken = dict(self._served)
        self._served.clear()
        return taken

    def extend(self, model: str, records: Sequence[RequestRecord]) -> None:
        """With a worker's, which may be up to one report's time out of order."""
        self._served[model].extend(records[:-1])
        if records:
            self.note(model, records[-1])

    def note(self, model: str, served: RequestRecord) -> None:
        kept = self._served[model]
        kept.append(served)
        while kept[0].ended_at < served.ended_at - KEPT_S:
            kept.popleft()

    def ended_since(self, model: str, since: float, limit: int = MAX_KEPT) -> list[RequestRecord]:
        """The newest first."""
        newest = itertools.islice(reversed(self._served[model]), limit)
        return list(itertools.takewhile(lambda served: served.ended_at >= since, newest))
