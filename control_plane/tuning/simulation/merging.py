"""A gateway that sends the requests of one turn of its event loop to Triton as one call."""

import math
from collections.abc import Sequence

from control_plane.tuning.simulation.dynamic_batcher import SimulatedBatchers


class MergedCalls:
    """Nothing waits on purpose. A turn lasts for its call and its requests, while the next gathers."""

    def __init__(self, server: SimulatedBatchers, call_s: float, request_s: float) -> None:
        self._server, self._call_s, self._request_s = server, call_s, request_s
        self._gathered: list[int] = []
        self._sends_at, self._free_at = math.inf, 0.0

    def add(self, index: int, now: float) -> None:
        self._sends_at = max(now, self._free_at)
        self._gathered.append(index)

    def next_answers_at(self, until: float) -> float:
        answers_at = self._server.next_answers_at(min(until, self._sends_at))
        if self._sends_at > min(until, answers_at) or not self._gathered:
            return answers_at
        self._server.add_together(self._gathered, self._sends_at)
        self._free_at = self._sends_at + self._call_s + self._request_s * len(self._gathered)
        self._gathered, self._sends_at = [], math.inf
        return self._server.next_answers_at(until)

    def take_answers(self) -> tuple[Sequence[int], Sequence[int]]:
        return self._server.take_answers()
