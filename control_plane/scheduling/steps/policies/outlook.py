"""For the `headway` policy: which prompts would be on time, at each pace of the streams."""

import heapq
import math
from itertools import compress
from operator import not_
from typing import NamedTuple

from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.step import Request
from control_plane.scheduling.steps.timer import with_decodes

MAX_GAP_TPOTS = 4
# Of each target, the rest covers transport. The timer's error comes on top.
_TTFT_AIM, _TPOT_AIM, _GAP_AIM = 0.96, 0.99, 0.96
# Streams end, so prompts are never planned to get less than this share of a step.
_MIN_PROMPT_SHARE = 0.25


class Pace(NamedTuple):
    due: list[Request]  # the streams that need a place in this step
    ahead: list[Request]
    first_s: float  # the longest that this step may be
    later_s: float  # and each of those after it
    first_extra_s: float  # of this step, what is not for prompts
    later_extra_s: float

    def takes_s(self, prefill_s: float) -> float:
        """Until so much of prompts is done."""
        if (rest_s := prefill_s + self.first_extra_s - self.first_s) <= 0:
            return prefill_s + self.first_extra_s
        least_s = self.later_extra_s * _MIN_PROMPT_SHARE / (1 - _MIN_PROMPT_SHARE)
        room_s = max(self.later_s - self.later_extra_s, least_s)
        return self.first_s + rest_s + self.later_extra_s * (1 + rest_s // room_s)


class Outlook:
    def __init__(
        self, batch: Batch, streams: list[Request], tpot_s: float, costs_s: dict[Request, float], now: float
    ) -> None:
        """`tpot_s` is the streams' tightest. `costs_s` has the prompts' seconds, in order of deadline."""
        self._timer, self._shape = batch.timer, batch.step.shape
        self._streams, self._tpot_s, self._costs_s, self._now = streams, tpot_s, costs_s, now
        everyone = with_decodes(self._shape, streams)
        self.decoding_s, self._extra_s = (
            self._timer.predict_s(everyone),
            self._timer.beside_prompts_s(everyone),
        )
        # A step seldom takes more than its prediction times the first, or less than that times the second.
        self.doubt, self.luck = 1 / _TTFT_AIM + 2 * self._timer.error, 1 / (1 + 2 * self._timer.error)
        # On a model that is far too slow for the target, prompts still get half the time.
        self._gaps_end_at = [
            stream.last_token_at
            + max(MAX_GAP_TPOTS * _GAP_AIM * stream.urgency.tpot_s, 2 * self.decoding_s * stream.missed)
            for stream in streams
        ]

    def steady(self) -> Pace:
        """No stream falls behind its TPOT."""
        # Each step makes up for the last one's error, so little of it is left in a mean.
        aim = _TPOT_AIM - self._timer.error / 2
        due_at = [
            math.inf
            if stream.missed
            else stream.first_token_at + stream.generated * aim * stream.urgency.tpot_s
            for stream in self._streams
        ]
        return self._pace(list(map(min, due_at, self._gaps_end_at)), aim * self._tpot_s)

    def hurried(self) -> Pace:
        """Streams wait for as long as they ever may."""
        return self._pace(self._gaps_end_at, MAX_GAP_TPOTS * _GAP_AIM * self._tpot_s)

    def on_time(self, pace: Pace, doubt: float = 1.0) -> set[Request]:
        """The most prompts that can all be on time. This is Moore and Hodgson's rule."""
        kept: list[tuple[float, int, Request]] = []
        total_s = 0.0
        for request, seconds in self._costs_s.items():
            heapq.heappush(kept, (-seconds, request.number, request))
            total_s += seconds
            if self._now + doubt * pace.takes_s(total_s) > prompt_due_at(request):
                total_s += heapq.heappop(kept)[0]
        return {request for _, _, request in kept}

    def _pace(self, due_at: list[float], later_s: float) -> Pace:
        first_s = max(min(due_at, default=math.inf) - self._now, 1.001 * self.decoding_s)
        all_prompts_s = self.doubt * (self._extra_s + sum(self._costs_s.values())) + self.decoding_s
        # Only those that could not wait for the step after this one need a place in it.
        soon = self._now + min(first_s, all_prompts_s) + min(first_s, self._tpot_s)
        ahead, due = partition(self._streams, [soon < at < math.inf for at in due_at])
        first_extra_s = self._timer.beside_prompts_s(with_decodes(self._shape, due))
        return Pace(due, ahead, first_s, later_s, first_extra_s, self._extra_s)


def prompt_due_at(request: Request) -> float:
    """Infinity where there is no first token to be on time with."""
    if request.urgency.best_effort or request.promoted_until or request.generated or request.missed:
        return math.inf
    return request.first_token_due_at


def partition(requests: list[Request], chosen: list[bool]) -> tuple[list[Request], list[Request]]:
    return list(compress(requests, chosen)), list(compress(requests, map(not_, chosen)))
