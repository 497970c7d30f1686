"""Predicts a request's wait from those of recent ones. What it has not seen, it assumes is fast.

A forecast outlives the backlog that it was learnt in, and a few slow requests can spoil it. So a request is
refused only on the share of it that has been borne out since the model was last idle.
"""

import math
from abc import ABC, abstractmethod

from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.online_fit import OnlineFit, blend

_MEMORY_S = 2.0
_MIN_MEMORY_REQUESTS = 8


class Forecast(ABC):
    def __init__(self, limit_rows: int, parallel_rows: float = math.inf) -> None:
        self.limit_rows, self._parallel_rows = limit_rows, parallel_rows
        self.rows = 0
        self.rows_elsewhere = 0  # that other gateways have in flight on the same replicas
        self.work = 0.0
        self._now = 0.0
        self._row_seconds = 0.0  # of the rows that the model can work on at once

    @abstractmethod
    def alone_s(self, request: QueuedRequest) -> float:
        """To its first output, on an idle model."""

    @abstractmethod
    def behind_s(self, request: QueuedRequest, queued_work: float) -> float:
        """To its first output, behind what is in flight and this much more."""

    @abstractmethod
    def resize(self, limit_rows: int, parallel_rows: int) -> None: ...

    @property
    @abstractmethod
    def confirmed_share(self) -> float:
        """From 0 to 1."""

    @abstractmethod
    def doubt(self) -> None:
        """The model has been idle."""

    def sent(self, request: QueuedRequest, now: float) -> None:
        self._pass_time(now)
        self.rows += request.rows
        self.work += request.work

    def first_output(self, request: QueuedRequest, now: float) -> None:
        self._pass_time(now)

    def ended(self, request: QueuedRequest, now: float, succeeded: bool) -> None:
        self._pass_time(now)
        self.rows -= request.rows
        self.work -= request.work

    def _pass_time(self, now: float) -> None:
        self._row_seconds += (now - self._now) * self._busy_rows()
        self._now = now

    def _busy_rows(self) -> float:
        return self.rows


class BatchForecast(Forecast):
    """For a model that answers once: the work ahead, over the rate at which full batches get through it."""

    def __init__(self, limit_rows: int, parallel_rows: int) -> None:
        super().__init__(limit_rows, parallel_rows)
        self._done_work = self._busy_s = self._done = 0.0
        self._alone = OnlineFit(features=2, memory=20)
        self.doubt()

    def doubt(self) -> None:
        self._fresh_work = self._fresh_busy_s = self._fresh_rows = 0.0

    @property
    def confirmed_share(self) -> float:
        if self._fresh_rows < self._parallel_rows or not (self._busy_s and self._fresh_work):
            return 0.0
        return min(self._fresh_busy_s / self._fresh_work * self._done_work / self._busy_s, 1.0)

    @property
    def floor_s(self) -> float:
        """About what the smallest request takes alone."""
        return self._alone.predict((1, 1))

    def alone_s(self, request: QueuedRequest) -> float:
        return max(self._alone.predict((1, request.work)), self._seconds_for(request.work))

    def behind_s(self, request: QueuedRequest, queued_work: float) -> float:
        return self._seconds_for(self.work + queued_work + request.work)

    def resize(self, limit_rows: int, parallel_rows: int) -> None:
        # Half the replicas take twice the time.
        self._busy_s *= self._parallel_rows / parallel_rows
        self._fresh_busy_s *= self._parallel_rows / parallel_rows
        self._row_seconds *= parallel_rows / self._parallel_rows
        self.limit_rows, self._parallel_rows = limit_rows, parallel_rows

    def sent(self, request: QueuedRequest, now: float) -> None:
        request.work_ahead = self.work if self.rows else 0
        super().sent(request, now)

    def ended(self, request: QueuedRequest, now: float, succeeded: bool) -> None:
        super().ended(request, now, succeeded)
        # A half-empty batch might have done twice the work in the same time.
        spent_s, self._row_seconds = self._row_seconds / self._parallel_rows, 0.0
        if not succeeded:
            return
        # A busy model is never seen alone, but it is no slower alone than in a crowd.
        if not request.work_ahead or now - request.sent_at < self._alone.predict((1, request.work)):
            self._alone.observe((1, request.work), now - request.sent_at)
        keep = max(math.exp(-spent_s / _MEMORY_S), 1 - 1 / _MIN_MEMORY_REQUESTS)
        self._busy_s = keep * self._busy_s + spent_s
        self._done_work = keep * self._done_work + request.work
        self._done += request.rows
        self._fresh_busy_s = keep * self._fresh_busy_s + spent_s
        self._fresh_work = keep * self._fresh_work + request.work
        self._fresh_rows += request.rows

    def _busy_rows(self) -> float:
        # With the others' rows counted, the rate that it learns is that of this gateway's own share.
        return self.rows and min(self.rows + self.rows_elsewhere, self._parallel_rows)

    def _seconds_for(self, work: float) -> float:
        # A batch's time is known at its first answer, but its work only at its last.
        if self._done < self._parallel_rows and self.rows > 1:
            return 0.0
        return work * self._busy_s / self._done_work if self._done_work else 0.0


class StreamForecast(Forecast):
    """For one class on a model that streams. It also finds how many streams can keep their TPOT at once."""

    _AIM = 0.85
    # Just above the pace that bulk work fills steps to, which is no sign of crowding.
    _ROOM_TO_GROW = 0.88
    # One slow stream alone may have been a cold start.
    _LONE_MISSES_TO_GIVE_UP = 2
    _GROWTH = 0.15

    def __init__(self, limit_rows: int) -> None:
        super().__init__(limit_rows)
        self._max_rows = limit_rows
        self._allowed = float(limit_rows)
        self._lone_misses = 0
        self._prefill_work = 0.0
        self._first_output = OnlineFit(features=2, memory=50)
        self._stream_s = self._charged_work = self._prompt_work = 0.0
        self.doubt()

    def doubt(self) -> None:
        self._measured_s = self._expected_s = self._fresh_share = 0.0

    @property
    def confirmed_share(self) -> float:
        borne_out = min(self._measured_s / self._expected_s, 1.0) if self._expected_s else 0.0
        return max(borne_out, self._fresh_share)

    def _check(self, measured_s: float, expected_s: float) -> None:
        self._measured_s += measured_s
        self._expected_s += expected_s or measured_s
        # Of the forecast itself, which forgets at about this pace.
        self._fresh_share += 0.1 * (1 - self._fresh_share)

    def alone_s(self, request: QueuedRequest) -> float:
        return self._first_output.predict((1, request.prompt_work))

    def behind_s(self, request: QueuedRequest, queued_work: float) -> float:
        # Those ahead are taken to be like recent ones, whatever this one's own length.
        queued = queued_work / (self._charged_work or request.work)
        prefill_work = self._prefill_work + queued * self._prompt_work + request.prompt_work
        slots_short = max(0.0, self.rows + self.rows_elsewhere + queued + 1 - self.limit_rows)
        slot_s = slots_short * self._stream_s / self.limit_rows
        return max(self._first_output.predict((1, prefill_work)), slot_s + self.alone_s(request))

    def resize(self, limit_rows: int, parallel_rows: int) -> None:
        self._allowed = min(max(self._allowed * limit_rows / self._max_rows, 1), limit_rows)
        self.limit_rows, self._max_rows = round(self._allowed), limit_rows

    def sent(self, request: QueuedRequest, now: float) -> None:
        super().sent(request, now)
        self._charged_work = blend(self._charged_work, request.work)
        self._prompt_work = blend(self._prompt_work, request.prompt_work)
        # Without a first token to mark it, the end of a prefill cannot be seen.
        if request.streams:
            self._prefill_work += request.prompt_work
        request.work_ahead, request.stream_seconds_before = self._prefill_work, self._row_seconds

    def first_output(self, request: QueuedRequest, now: float) -> None:
        super().first_output(request, now)
        self._prefill_work -= request.prompt_work
        self._check(now - request.sent_at, self._first_output.predict((1, request.work_ahead)))
        self._first_output.observe((1, request.work_ahead), now - request.sent_at)

    def ended(self, request: QueuedRequest, now: float, succeeded: bool) -> None:
        super().ended(request, now, succeeded)
        if request.streams and request.first_output_at is None:
            self._prefill_work -= request.prompt_work
        if not succeeded or now <= request.sent_at:
            return
        self._check(now - request.sent_at, self._stream_s)
        self._stream_s = blend(self._stream_s, now - request.sent_at)
        if (tokens := request.produced_tokens // request.rows) > 1 and request.tpot_target_s < math.inf:
            began_at = request.first_output_at or request.sent_at + self.alone_s(request)
            streams = (self._row_seconds - request.stream_seconds_before) / (now - request.sent_at)
            self._adapt((now - began_at) / (tokens - 1) / request.tpot_target_s, streams)

    def _adapt(self, slo_ratio: float, streams: float) -> None:
        if slo_ratio <= 1:
            self._lone_misses = 0
            if slo_ratio <= self._ROOM_TO_GROW:
                self._allowed = min(self._allowed + self._GROWTH, self._max_rows)
        elif streams < 1.5:
            self._lone_misses += 1
        else:
            # One short stream that met a long prompt says little, so it can only do so much.
            self._allowed = max(min(self._allowed, streams * self._AIM / slo_ratio), 0.8 * self._allowed, 1)
        # Where no limit would help, requests are served and counted as misses.
        too_slow_alone = self._lone_misses >= self._LONE_MISSES_TO_GIVE_UP
        self.limit_rows = self._max_rows if too_slow_alone else int(self._allowed)
