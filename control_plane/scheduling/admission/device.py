"""Shares one replica's device between its models, which Triton's priorities do not cross.

A flow is one class on one model. It yields to the more urgent flows, with a target, of other models:
- While one of those has been seen lately, it keeps only a short slice of work in flight.
- While one runs, it rests between slices, and so gets only its share of the time. That share grows while
  the urgent requests are far from their targets, and falls fast when they come near.
- While one waits for its first output, it gets only the guaranteed share.
- Streams cannot be cut into slices. Their engine is told the share, or else fewer of them run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.shares import GUARANTEED_SHARE

# An urgent request may arrive just behind a slice, so a slice takes only this share of its target.
_SLICE_SHARE_OF_TARGET = 0.1
_SLICED_FOR_S, _PACED_FOR_S = 60.0, 5.0
# Requests sent this close together join one batch.
_BURST_S = 0.002
# Of the urgent target. A cut comes well before a miss, and between the two the share rests.
_GROW_BELOW_SLO_RATIO, _CUT_ABOVE_SLO_RATIO = 0.45, 0.65
_GROWTH_PER_SECOND, _CUT, _CUT_EVERY_S = 0.02, 0.5, 0.5


@dataclass(slots=True, eq=False)
class Flow:
    model: str
    priority: int
    rows: int = 0
    unanswered: int = 0
    seen_at: float = -math.inf
    target_s: float = math.inf
    untold_slo_ratio: float = 0.0  # the worst that the other workers have not heard of
    # As one that yields:
    share: float = 0.25  # low at first, until the urgent requests have shown that they have room
    judged_at: float = -math.inf
    cut_at: float = -math.inf
    slice_rows: float = 1.0
    slice_s: float = 0.0
    began_at: float = 0.0
    ended_at: float = 0.0


class Device:
    def __init__(self) -> None:
        self._flows: dict[tuple[str, int], Flow] = {}
        self._elsewhere: Sequence[Flow] = ()

    def tell(self) -> list[Flow]:
        """Its flows, for the gateway's other workers to `hear`."""
        told = [replace(flow) for flow in self._flows.values()]
        for flow in self._flows.values():
            flow.untold_slo_ratio = 0.0
        return told

    def hear(self, flows: Sequence[Flow], now: float) -> None:
        for flow in flows:
            self._judge_below(flow, flow.untold_slo_ratio, now)
        self._elsewhere = flows

    def yields(self, model: str, priority: int, now: float) -> bool:
        return bool(self._above(self._flow(model, priority), now - _SLICED_FOR_S))

    def admits(self, model: str, request: QueuedRequest, now: float, stream_rows: int = 0) -> bool:
        """`stream_rows` is the in-flight limit of a model that streams."""
        flow = self._flow(model, request.priority)
        if not (above := self._above(flow, now - (_PACED_FOR_S if stream_rows else _SLICED_FOR_S))):
            return True
        if flow.rows and flow.rows + request.rows > (flow.share * stream_rows or flow.slice_rows):
            return False
        if stream_rows or not any(other.rows for other in above):
            return True
        if flow.rows:
            return now - flow.began_at < _BURST_S
        share = GUARANTEED_SHARE if any(other.unanswered for other in above) else flow.share
        return now - flow.ended_at >= flow.slice_s * (1 - share) / share

    def pace(self, model: str, now: float) -> tuple[int, float] | None:
        """For an engine that can rest: from which priority on its work yields, and its share of the time."""
        yielding = [
            flow
            for flow in (*self._flows.values(), *self._elsewhere)
            if flow.model == model and flow.rows and self._above(flow, now - _PACED_FOR_S)
        ]
        first = min(yielding, key=lambda flow: flow.priority, default=None)
        return (first.priority, first.share) if first and first.share < 1 else None

    def sent(self, model: str, request: QueuedRequest, now: float) -> None:
        flow = self._flow(model, request.priority)
        if not flow.rows:
            flow.began_at = now
        flow.rows += request.rows
        flow.unanswered += 1
        if (target_s := min(request.first_output_target_s, request.tpot_target_s * 10)) < math.inf:
            flow.seen_at, flow.target_s = now, target_s

    def first_output(self, model: str, request: QueuedRequest) -> None:
        self._flow(model, request.priority).unanswered -= 1

    def ended(self, model: str, request: QueuedRequest, now: float, *, succeeded: bool) -> None:
        flow = self._flow(model, request.priority)
        was_full = flow.rows + 1 > flow.slice_rows
        flow.rows -= request.rows
        flow.unanswered -= request.first_output_at is None
        if not succeeded or len(self._flows) + len(self._elsewhere) == 1:
            return
        flow.slice_s, flow.ended_at = now - request.sent_at, now
        if above := self._above(flow, now - _SLICED_FOR_S):
            if flow.slice_s > _SLICE_SHARE_OF_TARGET * min(other.target_s for other in above):
                flow.slice_rows = max(1.0, flow.slice_rows - 0.5 * request.rows)
            elif was_full:
                flow.slice_rows += request.rows / 4
        slo_ratio = request.slo_ratio(now)
        flow.untold_slo_ratio = max(flow.untold_slo_ratio, slo_ratio)
        self._judge_below(flow, slo_ratio, now)

    def _judge_below(self, urgent: Flow, slo_ratio: float, now: float) -> None:
        for flow in self._flows.values() if slo_ratio else ():
            if flow.model != urgent.model and flow.priority > urgent.priority:
                _judge(flow, slo_ratio, now)

    def _flow(self, model: str, priority: int) -> Flow:
        key = model, priority
        return self._flows.get(key) or self._flows.setdefault(key, Flow(model, priority))

    def _above(self, flow: Flow, since: float) -> list[Flow]:
        return [
            other
            for other in (*self._flows.values(), *self._elsewhere)
            if other.priority < flow.priority
            and other.model != flow.model
            and (other.seen_at > since or (other.rows and other.target_s < math.inf))
        ]


def _judge(flow: Flow, urgent_slo_ratio: float, now: float) -> None:
    # A flow that was not running has earned neither trust nor blame.
    if not flow.rows and now - flow.ended_at > _PACED_FOR_S:
        return
    if urgent_slo_ratio < _GROW_BELOW_SLO_RATIO:
        flow.share = min(1.0, flow.share + _GROWTH_PER_SECOND * min(now - flow.judged_at, _PACED_FOR_S))
    elif urgent_slo_ratio > _CUT_ABOVE_SLO_RATIO and now - flow.cut_at > _CUT_EVERY_S:
        flow.share, flow.cut_at = max(GUARANTEED_SHARE, _CUT * flow.share), now
    flow.judged_at = now
