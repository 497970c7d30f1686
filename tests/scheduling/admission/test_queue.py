"""The gateway's queue, in simulated time."""

import heapq
import itertools
import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from control_plane.scheduling.admission.forecast import BatchForecast
from control_plane.scheduling.admission.queue import AdmissionQueue, Capacity, QueueLimits
from control_plane.scheduling.admission.quota import Quota
from control_plane.scheduling.admission.request import QueuedRequest, Refusal, Stage

ROOMY = QueueLimits(10**6, 10**12, shared=True)


def queued(tenant="a", priority=1, work=1, weight=1, at=0.0, **more):
    return QueuedRequest(tenant, weight, priority, at, work, **more)


def serve_in_turn(queue, count):
    served = []
    for _ in range(count):
        (one,) = queue.dispatch(0)
        queue.end(one, 0, True)
        served.append(one)
    return served


def queue_with(requests, capacity=None, limits=ROOMY):
    queue = AdmissionQueue(capacity or Capacity(1, 1), limits)
    assert not any(queue.offer(request) for request in requests)
    return queue


def test_a_higher_class_goes_first_and_a_tenant_keeps_its_order():
    requests = [queued(priority=3), queued(priority=2), queued(priority=1), queued(priority=1)]
    assert serve_in_turn(queue_with(requests), 4) == [requests[2], requests[3], requests[1], requests[0]]


def test_each_lower_class_gets_a_small_share():
    queue = queue_with([queued(priority=priority) for priority in (1, 2, 3) for _ in range(2000)])
    shares = Counter(request.priority for request in serve_in_turn(queue, 2000))
    assert (shares[2] / 2000, shares[3] / 2000) == pytest.approx((0.05, 0.05), abs=0.007)


def test_tenants_share_by_weight_in_tokens_however_many_requests_they_send():
    heavy = [queued("heavy", work=50, weight=2) for _ in range(300)]
    chatty = [queued("chatty", work=5) for _ in range(3000)]
    work = Counter()
    for request in serve_in_turn(queue_with(chatty + heavy), 1200):
        work[request.tenant] += request.work
    assert work["heavy"] / work["chatty"] == pytest.approx(2, rel=0.02)


def test_idle_time_is_not_banked():
    queue = queue_with([queued("early") for _ in range(200)])
    serve_in_turn(queue, 100)
    for _ in range(100):
        queue.offer(queued("late"))
    assert Counter(request.tenant for request in serve_in_turn(queue, 20))["late"] in (10, 11)


@pytest.mark.parametrize("succeeded", [True, False])
def test_unused_output_tokens_are_given_back(succeeded):
    requests = [
        queued(name, output_tokens=n) for _ in range(100) for name, n in (("wary", 500), ("exact", 5))
    ]
    queue, served = queue_with(requests), Counter()
    for _ in range(100):
        (one,) = queue.dispatch(0)
        one.produced_tokens = 5
        queue.end(one, 0, succeeded)
        served[one.tenant] += 1
    assert served == {"wary": 50, "exact": 50}


def test_only_a_preempting_model_is_sent_urgent_work_past_a_full_window():
    for preempts in (True, False):
        queue = queue_with(
            [queued(priority=3) for _ in range(5)], Capacity(2, 2, streams=True, preempts=preempts)
        )
        assert len(queue.dispatch(0)) == 2
        queue.offer(urgent := queued())
        assert queue.dispatch(0) == ([urgent] if preempts else [])


def test_a_flood_cannot_fill_the_queue_for_other_tenants_or_classes():
    queue = AdmissionQueue(Capacity(1, 1), QueueLimits(100, 1000, shared=True))
    assert Counter(queue.offer(queued("flood", 3)) for _ in range(200))[Refusal.QUEUE_FULL] > 100
    assert queue.offer(queued("other", 3)) is None
    assert queue.offer(queued("flood", 1, size_bytes=600)) is None
    assert queue.offer(queued("other", 1, size_bytes=600)) is Refusal.QUEUE_FULL


def batch_server(queue, arrivals, batch_s, rows):
    """A model that takes `batch_s` for up to `rows` requests. Returns each served request's latency."""
    events = [(request.arrived_at, index, request) for index, request in enumerate(arrivals)]
    order, inside, latencies, busy = itertools.count(len(events)), [], {}, False
    while events:
        now, _, event = heapq.heappop(events)
        if isinstance(event, QueuedRequest):
            queue.offer(event)
        else:
            busy = False
            for done in event:
                queue.end(done, now, True)
                latencies[done] = now - done.arrived_at
        inside += queue.dispatch(now)
        if inside and not busy:
            heapq.heappush(events, (now + batch_s, next(order), inside[:rows]))
            inside, busy = inside[rows:], True
    return latencies


def poisson(rate, seconds, **more):
    dice = random.Random(0)
    return [
        queued(at=at, **more) for at in sorted(dice.uniform(0, seconds) for _ in range(int(rate * seconds)))
    ]


@pytest.mark.parametrize(("batch_s", "rows"), [(0.05, 8), (0.02, 1), (0.1, 32)])
def test_overload_is_refused_and_a_feasible_load_is_not(batch_s, rows):
    def run(load):
        arrivals = poisson(load * rows / batch_s, 20, first_output_target_s=0.5)
        return arrivals, batch_server(
            AdmissionQueue(Capacity(2 * rows, rows), ROOMY), arrivals, batch_s, rows
        )

    arrivals, latencies = run(0.8)
    assert len(latencies) >= 0.998 * len(arrivals)
    _, latencies = run(3)
    assert sum(latency <= 0.5 for latency in latencies.values()) / 20 > 0.93 * rows / batch_s


def test_a_burst_that_batching_can_absorb_is_not_refused_after_a_quiet_spell():
    quiet = [queued(at=at, first_output_target_s=0.5) for at in range(20)]
    burst = [queued(at=30, first_output_target_s=0.5) for _ in range(40)]
    assert len(batch_server(AdmissionQueue(Capacity(16, 8), ROOMY), quiet + burst, 0.05, 8)) == 60


def test_best_effort_work_and_work_that_would_miss_anyway_are_served():
    for target_s in (math.inf, 0.5):
        arrivals = [queued(at=at, first_output_target_s=target_s) for at in [0, *[5] * 10]]
        assert len(batch_server(AdmissionQueue(Capacity(2, 1), ROOMY), arrivals, 0.8, 1)) == 11


@pytest.mark.parametrize(("alone_s", "can_keep_tpot"), [(0.02, True), (0.2, False)])
def test_streams_are_limited_to_as_many_as_keep_their_tpot_unless_none_could(alone_s, can_keep_tpot):
    queue = AdmissionQueue(Capacity(64, 64, streams=True, preempts=True), ROOMY)
    arrivals = poisson(
        18, 120, work=30, output_tokens=30, streams=True, first_output_target_s=0.5, tpot_target_s=0.1
    )
    now, tokens, met = 0.0, {}, []
    while now < 120:
        while arrivals and arrivals[0].arrived_at <= now:
            queue.offer(arrivals.pop(0))
        tokens |= dict.fromkeys(queue.dispatch(now), 0)
        now += alone_s + 0.005 * len(tokens)
        for request in list(tokens):
            tokens[request] += 1
            if tokens[request] == 1:
                queue.first_output(request, now)
            elif tokens[request] == 30:
                request.produced_tokens = tokens.pop(request)
                queue.end(request, now, True)
                met.append((now - request.first_output_at) / 29 <= 0.1)
    if can_keep_tpot:
        # Sixteen streams keep the TPOT, and finish 5.3 requests a second.
        assert sum(met) / 120 > 0.85 * 5.3
    else:
        assert len(tokens) > 16


def warmed_stream_queue(slots):
    """Its streams take 2 s, and a millisecond for each prompt token."""
    queue = AdmissionQueue(Capacity(slots, slots, streams=True), ROOMY)
    for at in range(0, 100, 5):
        queue.offer(one := queued(work=50 + at, at=at, output_tokens=32, streams=True))
        queue.dispatch(at)
        queue.first_output(one, at + one.prompt_work / 1000)
        queue.end(one, at + 2, True)
    return queue


def test_the_wait_for_a_slot_does_not_depend_on_a_newcomers_max_tokens():
    queue = warmed_stream_queue(18)
    for _ in range(18):
        queue.offer(queued(work=50, output_tokens=32))
    queue.dispatch(200)
    (wait_s,) = {queue.wait_s(queued(work=50, output_tokens=tokens, streams=True)) for tokens in (32, 1000)}
    assert wait_s == pytest.approx(2 / 18 + 0.05, rel=0.1)


def test_generations_that_do_not_stream_are_not_taken_for_endless_prefills():
    queue = warmed_stream_queue(16)
    for at in range(200, 210):
        assert queue.offer(queued(work=150, at=at, output_tokens=32, first_output_target_s=0.5)) is None
        queue.dispatch(at)


def test_long_bulk_requests_in_flight_leave_time_for_an_urgent_one():
    queue = AdmissionQueue(Capacity(16, 1), ROOMY)
    for at, work in enumerate([10, 100] * 5):
        queue.offer(one := queued(work=work))
        queue.dispatch(at)
        queue.end(one, at + work / 1000, True)
    for _ in range(16):
        queue.offer(queued(priority=3, work=90, urgent_target_s=0.5))
    assert len(queue.dispatch(20)) == 2
    assert queue.offer(queued(work=10, at=20, first_output_target_s=0.5)) is None


@given(seed=st.integers(0, 2**32), limit=st.integers(1, 8), streams=st.booleans(), preempts=st.booleans())
def test_every_request_ends_exactly_once_and_nothing_leaks(seed, limit, streams, preempts):
    dice = random.Random(seed)
    queue = AdmissionQueue(
        Capacity(limit, limit, streams, streams and preempts), QueueLimits(12, 400, shared=True)
    )
    quotas = {name: Quota(10**6, 10**9, max_concurrent=9) for name in "abc"}
    live, sent, endings, offered, now = [], Counter(), Counter(), [], 0.0

    def finish(one, output_tokens):
        live.remove(one)
        one.produced_tokens = output_tokens or 0
        queue.end(one, now, output_tokens is not None)
        quotas[one.tenant].settle(5, dice.randint(0, 9), now)
        endings[one] += 1

    for turn in itertools.count():
        now += dice.expovariate(20)
        flying = [request for request in live if request.stage is Stage.IN_FLIGHT]
        assert flying or not live, "work is queued while the model is idle"
        if turn < 200 and dice.random() < 0.6:
            one = queued(dice.choice("abc"), dice.randint(1, 3), dice.randint(1, 50), at=now, output_tokens=3)
            one.streams, one.urgent_target_s = streams, dice.choice([0.2, math.inf])
            one.rows, one.size_bytes = dice.choice([1, 1, 3]), dice.randint(1, 90)
            one.first_output_target_s, one.tpot_target_s = dice.choice([(0.3, 0.05), (math.inf, math.inf)])
            offered.append(one)
            if quotas[one.tenant].take(5, now):
                endings[one] += 1
            elif queue.offer(one):
                quotas[one.tenant].refund(5, now)
                endings[one] += 1
            else:
                live.append(one)
        elif live and dice.random() < 0.2:
            finish(dice.choice(live), None)
        elif flying:
            one = dice.choice(flying)
            if streams and one.first_output_at is None:
                queue.first_output(one, now)
            else:
                finish(one, dice.randint(0, 6))
        elif turn >= 200:
            break
        sent.update(queue.dispatch(now))
        flying = [request for request in live if request.stage is Stage.IN_FLIGHT]
        assert (queue.rows_in_flight, queue.queued) == (
            sum(request.rows for request in flying),
            len(live) - len(flying),
        )
        assert queue.capacity.preempts or queue.rows_in_flight <= limit or len(flying) == 1
    assert endings == dict.fromkeys(offered, 1) and set(sent.values()) <= {1}
    assert (queue.rows_in_flight, queue.queued, *(quota.concurrent for quota in quotas.values())) == (0,) * 5


def test_a_slow_first_request_is_forgotten_even_if_the_model_is_never_idle_again():
    forecast = BatchForecast(limit_rows=4, parallel_rows=1)
    requests = [QueuedRequest("tenant", 1, 1, 0, 10, 0, 1, 100) for _ in range(200)]
    forecast.sent(requests[0], 0)
    for number, (earlier, later) in enumerate(itertools.pairwise(requests)):
        later.sent_at = now = 2 + 0.05 * number
        forecast.sent(later, now)
        forecast.ended(earlier, now, succeeded=True)
    assert forecast.alone_s(requests[0]) < 0.1


@pytest.mark.parametrize("quick_ones", range(4))
def test_a_few_slow_requests_do_not_make_an_idle_model_refuse_a_burst(quick_ones):
    queue = AdmissionQueue(Capacity(8, 4), ROOMY)
    for at, seconds in enumerate([1.5, 0.4, 0.3, *[0.02] * quick_ones]):
        queue.offer(one := queued(at=2 * at, first_output_target_s=0.5))
        queue.dispatch(2 * at)
        queue.end(one, 2 * at + seconds, True)
    burst = [queued(at=20 + 0.003 * n, first_output_target_s=0.5) for n in range(20)]
    assert len(batch_server(queue, burst, 0.02, 4)) == 20


def test_a_stale_forecast_refuses_no_stream_until_the_backlog_bears_it_out():
    def stream():
        return queued(work=50, at=200, output_tokens=32, streams=True, first_output_target_s=0.5)

    queue = warmed_stream_queue(2)
    assert not any(queue.offer(stream()) for _ in range(10))
    queue.first_output(queue.dispatch(200)[0], 200.1)
    assert queue.offer(stream()) is Refusal.WOULD_MISS
