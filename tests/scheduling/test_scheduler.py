import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from control_plane.scheduling.policies import POLICIES, sarathi
from control_plane.scheduling.scheduler import StepScheduler
from control_plane.scheduling.steps import Request, StepLimits, Urgency

URGENT = Urgency(1, ttft_s=0.5, tpot_s=0.1)
BULK = Urgency(3, longest_step_s=0.15)
CLASSES = [URGENT, Urgency(2, ttft_s=2, tpot_s=0.5), BULK]


def step_s(step):
    decodes, prompt_tokens, _, _ = step.shape()
    return 0.02 + 0.002 * decodes + 0.0015 * prompt_tokens


def scheduler_with(*requests, max_running=8, step_tokens=10, kv_tokens=1000):
    scheduler = StepScheduler(StepLimits(max_running, step_tokens, kv_tokens, max_chunks=2), sarathi)
    for request in requests:
        scheduler.add(request)
    return scheduler


def advance(scheduler):
    step = scheduler.plan(0)
    for request in scheduler.complete(step, 0):
        if request.generated == request.max_output_tokens:
            scheduler.remove(request)
    return step.decodes, step.chunks


def test_sarathi_packs_decodes_then_begun_prompts_then_new_ones():
    short, long, late = Request(4, 9), Request(20, 9), Request(7, 9)
    scheduler = scheduler_with(short, long, late)
    assert advance(scheduler) == ([], [(short, 4), (long, 6)])
    assert advance(scheduler) == ([short], [(long, 9)])
    assert advance(scheduler) == ([short], [(long, 5), (late, 4)])
    assert advance(scheduler) == ([short, long], [(late, 3)])


def test_a_request_that_does_not_fit_waits_and_is_not_overtaken():
    first, large, small = Request(4, 2), Request(8, 2), Request(1, 1)
    scheduler = scheduler_with(first, large, small, kv_tokens=12)
    assert advance(scheduler) == ([], [(first, 4)])
    assert advance(scheduler) == ([first], [])
    assert advance(scheduler) == ([], [(large, 8), (small, 1)])


@given(
    limits=st.builds(
        StepLimits, st.integers(1, 6), st.integers(1, 24), st.integers(40, 200), st.integers(1, 3)
    ),
    policy=st.sampled_from(sorted(POLICIES)),
    seed=st.integers(0, 2**32),
)
def test_limits_hold_and_every_request_ends(limits, policy, seed):
    dice = random.Random(seed)
    scheduler = StepScheduler(limits, POLICIES[policy])
    requests = [Request(dice.randint(1, 30), dice.randint(1, 10), dice.choice(CLASSES)) for _ in range(25)]
    unsent, live, cancelled = requests.copy(), [], set()
    now = 0
    while unsent or live:
        while unsent and (dice.random() < 0.3 or not live):
            live.append(unsent.pop())
            scheduler.add(live[-1])
        if dice.random() < 0.05:
            victim = live.pop(dice.randrange(len(live)))
            cancelled.add(victim)
            scheduler.remove(victim)
            continue
        step = scheduler.plan(now)
        members = step.decodes + [request for request, _ in step.chunks]
        assert members and len(set(members)) == len(members) and set(members) <= set(scheduler.running)
        assert len(step.decodes) + sum(tokens for _, tokens in step.chunks) <= limits.step_tokens
        assert len(step.chunks) <= limits.max_chunks and len(members) <= limits.max_running
        assert len(scheduler.running) <= limits.slots and not set(step.evicted) & set(members)
        assert all(request.uncomputed == 1 for request in step.decodes)
        assert all(0 < tokens <= request.uncomputed for request, tokens in step.chunks)
        seconds = step_s(step)
        scheduler.timer.observe(step.shape(), seconds)
        now += seconds
        advanced = scheduler.complete(step, now)
        assert sum(request.computed for request in live) <= scheduler.ledger.used_tokens <= limits.kv_tokens
        for request in advanced:
            if request.generated == request.max_output_tokens:
                live.remove(request)
                scheduler.remove(request)
    assert all(r.generated == r.max_output_tokens for r in requests if r not in cancelled)
    assert scheduler.idle and scheduler.ledger.used_tokens == 0


def play(scheduler, arrivals, until_s, on_end=lambda request: None):
    """Returns when each request ended, and each step's seconds and tokens."""
    now, ended_at, steps = 0.0, {}, []
    while now < until_s:
        while arrivals and arrivals[0][0] <= now:
            scheduler.add(arrivals.pop(0)[1])
        step = scheduler.plan(now)
        steps.append((step_s(step), sum(step.shape()[:2])))
        scheduler.timer.observe(step.shape(), step_s(step))
        now += step_s(step)
        for request in scheduler.complete(step, now):
            if request.generated == request.max_output_tokens:
                scheduler.remove(request)
                ended_at[request] = now
                on_end(request)
    return ended_at, steps


@pytest.mark.parametrize("seed", range(3))
def test_urgent_requests_keep_their_targets_in_a_flood_and_the_flood_gets_the_rest(seed):
    def flooded(arrivals):
        scheduler = scheduler_with(max_running=32, step_tokens=256, kv_tokens=10**6)
        for _ in range(96):
            scheduler.add(Request(64, 32, BULK))
        return play(
            scheduler, arrivals, 120, lambda r: r.urgency is BULK and scheduler.add(Request(64, 32, BULK))
        )

    dice = random.Random(seed)
    times = sorted(dice.uniform(5, 110) for _ in range(150))
    arrivals = [(at, Request(dice.randint(10, 64), dice.randint(8, 50), URGENT)) for at in times]
    ended_at, steps = flooded(arrivals.copy())
    met = [
        r.first_token_at - at <= 0.5 and (ended_at[r] - r.first_token_at) / (r.generated - 1) <= 0.1
        for at, r in arrivals
    ]
    assert sum(met) >= 0.99 * len(met)
    assert sum(tokens for _, tokens in steps) > 0.8 * sum(tokens for _, tokens in flooded([])[1])


def test_an_urgent_arrival_pauses_bulk_work_or_evicts_it_if_the_cache_is_full():
    for kv_tokens, computed_after in ((100, 4), (20, 0)):
        bulk, urgent = Request(4, 9, BULK), Request(4, 4, URGENT)
        scheduler = scheduler_with(bulk, max_running=1, kv_tokens=kv_tokens)
        advance(scheduler)
        scheduler.add(urgent)
        assert advance(scheduler) == ([], [(urgent, 4)])
        assert (bulk.computed, bulk.generated) == (computed_after, 1)
        while not scheduler.idle:
            advance(scheduler)
        assert bulk.generated == 9


@pytest.mark.parametrize("kv_tokens", [60, 10**6])
def test_a_lower_class_gets_its_small_share_under_endless_urgent_work(kv_tokens):
    urgent, bulk = ([Request(20, 10, urgency) for _ in range(50)] for urgency in (URGENT, BULK))
    scheduler = scheduler_with(*urgent, *bulk, max_running=2, step_tokens=64, kv_tokens=kv_tokens)
    ended_at, _ = play(scheduler, [], 60, lambda r: scheduler.add(Request(20, 10, r.urgency)))
    assert sum(request.urgency is BULK for request in ended_at) / len(ended_at) == pytest.approx(
        0.05, abs=0.015
    )
