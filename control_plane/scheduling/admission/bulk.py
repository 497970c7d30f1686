"""Guards urgent streams against bulk work, on an LLM's server that treats all its requests alike.

Bulk work is any that a more urgent class may arrive beside. Once it has been sent it cannot be paused, and it
costs the urgent requests in three ways, each of which has a bound here:
- It takes slots. A few are kept free.
- Its streams lengthen every step. So many may run as keep a step within a share of the urgent TPOT.
- Its prompts stall every stream. One is sent when each urgent request has the time to spare, and when one
  that arrived just after it would still be in time.
"""

import math
from collections import deque

from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.online_fit import OnlineFit
from control_plane.scheduling.shares import earned
from control_plane.scheduling.sla import percentile

# Of the urgent TPOT, what a step may take. The rest pays for prompts.
_FIRST_STEP_SHARE, _MIN_STEP_SHARE, _MAX_STEP_SHARE = 0.6, 0.2, 0.75
# Of each urgent target, what is planned with. The rest covers the error of these predictions.
_AIM = 0.78
_STALL_SHARE_OF_TTFT = 0.4
_FIRST_STREAMS = 4
_STEPS_KEPT, _ANSWERS_GIVEN_UP = 8, 50
_LENGTHS_KEPT, _SHORT_SHARE = 200, 0.05


class BulkGuard:
    def __init__(self) -> None:
        self._streams, self._allowed = 0, float(_FIRST_STREAMS)
        self._step_share, self._step_s = _FIRST_STEP_SHARE, 0.0
        self._recent_steps_s: deque[float] = deque(maxlen=_STEPS_KEPT)
        self._gives_up_until = -math.inf
        self._first_output = OnlineFit(features=2, memory=100)
        # The time of all the bulk prompts that were ever sent, and when the last of them will be done.
        self._stalled_s = self._stalled_until = 0.0
        # Each request in flight, with the stalls that were over when it was sent and those ahead of it.
        self._sent: dict[QueuedRequest, tuple[float, float]] = {}
        self._urgent: dict[QueuedRequest, None] = {}  # an ordered set
        self._lengths: deque[int] = deque(maxlen=_LENGTHS_KEPT)
        self._short_answer = 1.0
        self._credit = 0.0

    def admits(self, request: QueuedRequest, now: float, free_slots: int, slots: int) -> bool:
        if not (_is_bulk(request) and self._sent):
            return True
        if self._streams and free_slots - request.rows < math.isqrt(slots):
            return False
        if now < self._gives_up_until:
            return True
        if self._streams and self._streams + request.rows > self._allowed:
            return False
        own_s, pending_s = self._prefill_s(request), max(0.0, self._stalled_until - now)
        if pending_s and pending_s + own_s > _STALL_SHARE_OF_TTFT * request.urgent_target_s:
            return False
        above = (other for other in self._urgent if other.priority < request.priority)
        return self._credit >= request.work or all(own_s <= self._spare_s(other, now) for other in above)

    def sent(self, request: QueuedRequest, now: float) -> None:
        pending_s = max(0.0, self._stalled_until - now)
        if _is_bulk(request):
            self._streams += request.rows
            self._credit = 0.0
            self._stalled_s += (own_s := self._prefill_s(request))
            self._stalled_until = now + pending_s + own_s
        else:
            self._credit += earned(request.work)
        self._sent[request] = self._stalled_s, pending_s
        if min(request.first_output_target_s, request.tpot_target_s) < math.inf:
            self._urgent[request] = None

    def first_output(self, request: QueuedRequest, now: float) -> None:
        stalled_s, ahead_s = self._sent[request]
        # Stalls that came after it may have shared its step, so such a time would teach nothing certain.
        if stalled_s == self._stalled_s:
            self._first_output.observe((1, request.prompt_work), max(now - request.sent_at - ahead_s, 0.0))
        self._sent[request] = self._stalled_s - max(0.0, self._stalled_until - now), 0.0

    def ended(self, request: QueuedRequest, now: float, *, succeeded: bool) -> None:
        stalled_s, ahead_s = self._sent.pop(request)
        streams, is_urgent = self._streams, self._urgent.pop(request, False) is None
        self._streams -= request.rows * _is_bulk(request)
        if not succeeded or (tokens := request.produced_tokens // request.rows) < 2:
            return
        began_at = request.first_output_at or request.sent_at + ahead_s + self._prefill_s(request)
        stalls_s = self._stalled_s - max(0.0, self._stalled_until - now) - stalled_s
        step_s = max(now - began_at - stalls_s, (now - began_at) / 4) / (tokens - 1)
        self._step_s += (step_s - self._step_s) * (0.2 if self._step_s else 1)
        self._recent_steps_s.append(step_s)
        if is_urgent:
            self._lengths.append(tokens)
            self._short_answer = percentile(self._lengths, _SHORT_SHARE)
            self._judge(request.slo_ratio(now), has_company=bool(streams) or stalls_s > 0)
        if _is_bulk(request) and request.urgent_tpot_s < math.inf:
            self._resize(step_s / request.urgent_tpot_s, streams)
            # Where no limit would help, holding work back only wastes the server. It may be a slow spell.
            if streams == request.rows and min(self._recent_steps_s) > request.urgent_tpot_s:
                self._gives_up_until = now + _ANSWERS_GIVEN_UP * (now - request.sent_at)

    def _prefill_s(self, request: QueuedRequest) -> float:
        return self._first_output.weights[1] * request.prompt_work

    def _spare_s(self, urgent: QueuedRequest, now: float) -> float:
        """The stall that it can still bear, even if its answer turns out to be a short one."""
        stalled_s, ahead_s = self._sent[urgent]
        stalls_s = self._stalled_s - stalled_s
        if urgent.streams and urgent.first_output_at is None:
            first_at = urgent.sent_at + ahead_s + self._first_output.predict((1, urgent.prompt_work))
            due_at = urgent.arrived_at + _AIM * urgent.first_output_target_s
            before_s = due_at - max(first_at + stalls_s, now)
        else:
            before_s = math.inf
        decoding_s = now - (urgent.first_output_at or urgent.sent_at) - stalls_s
        tokens = max(self._short_answer, decoding_s / self._step_s if self._step_s else 0)
        tokens = min(tokens, urgent.output_tokens / urgent.rows)
        return min(before_s, max(tokens - 1, 1) * (_AIM * urgent.tpot_target_s - self._step_s) - stalls_s)

    def _judge(self, slo_ratio: float, *, has_company: bool) -> None:
        """One near miss undoes a hundred good answers, which is about what an SLA allows."""
        if has_company:
            change = -0.05 if slo_ratio > (1 + _AIM) / 2 else 0.0005
            self._step_share = min(max(self._step_share + change, _MIN_STEP_SHARE), _MAX_STEP_SHARE)

    def _resize(self, share_of_tpot: float, streams: int) -> None:
        """Over one round of answers, the number of streams moves halfway to where it should be."""
        room = self._step_share / share_of_tpot - 1
        if room < 0 or streams + 1 > self._allowed:
            self._allowed = max(self._allowed + min(room / 2, 1), 1.0)


def _is_bulk(request: QueuedRequest) -> bool:
    return request.urgent_target_s < math.inf
