import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import Request, StepLimits
from tests.support.steps import BULK, CLASSES, URGENT, advance, met, play, scheduler_with, step_s, tokens_in


def test_sarathi_packs_decodes_then_begun_prompts_then_new_ones():
    short, long, late = Request(4, 9), Request(20, 9), Request(7, 9)
    scheduler = scheduler_with(short, long, late)
    assert advance(scheduler) == ([], [(short, 4), (long, 6)])
    assert advance(scheduler) == ([short], [(long, 9)])
    assert advance(scheduler) == ([short], [(long, 5), (late, 4)])
    assert advance(scheduler) == ([short, long], [(late, 3)])


def test_a_request_that_does_not_fit_waits_and_is_not_overtaken():
    first, large, small = Request(4, 2), Request(30, 2), Request(1, 1)
    scheduler = scheduler_with(first, large, small, step_tokens=64, kv_tokens=48)
    assert advance(scheduler) == ([], [(first, 4)])
    assert advance(scheduler) == ([first], [])
    assert advance(scheduler) == ([], [(large, 30), (small, 1)])


def test_kv_is_counted_as_it_grows_and_the_newest_is_evicted_when_it_runs_out():
    old, new = Request(4, 40), Request(4, 40)
    scheduler = scheduler_with(old, new, kv_tokens=44)
    for _ in range(19):
        advance(scheduler)
    assert (old.generated, new.generated, scheduler.ledger.used_tokens) == (19, 19, 44)
    assert advance(scheduler) == ([old], [])
    assert (new.computed, new.evictions, scheduler.ledger.used_tokens) == (0, 1, 23)
    while not scheduler.idle:
        advance(scheduler)
    assert (old.evictions, new.generated) == (0, 40)


@pytest.mark.parametrize("policy", POLICIES)
@given(
    limits=st.builds(
        StepLimits,
        st.integers(1, 6),
        st.integers(1, 24),
        st.integers(70, 200),
        st.integers(1, 3),
        st.just(70),
        st.booleans(),
    ),
    seed=st.integers(0, 2**32),
)
@settings(max_examples=40)
def test_limits_hold_and_every_request_ends(policy, limits, seed):
    dice = random.Random(seed)
    scheduler = StepScheduler(
        limits, POLICIES[policy], lambda r: dice.choice([0, dice.randrange(r.prompt_tokens)])
    )
    requests = [Request(dice.randint(1, 30), dice.randint(1, 40), dice.choice(CLASSES)) for _ in range(20)]
    unsent, live, cancelled = requests.copy(), [], set()
    now = 0
    for _ in range(20_000):
        while unsent and (dice.random() < 0.3 or not live):
            live.append(unsent.pop())
            live[-1].arrived_at = now
            scheduler.add(live[-1])
        if not live:
            break
        if dice.random() < 0.01:
            victim = live.pop(dice.randrange(len(live)))
            cancelled.add(victim)
            scheduler.remove(victim)
            continue
        step = scheduler.plan(now)
        if not step:
            assert policy == "wait" and now < step.retry_at < now + 1
            now = step.retry_at
            continue
        members = step.decodes + [request for request, _ in step.chunks]
        assert len(set(members)) == len(members) and set(members) <= set(scheduler.running)
        assert step.prompt_tokens == sum(tokens for _, tokens in step.chunks)
        assert len(step.decodes) + step.prompt_tokens <= POLICIES[policy].token_budget(limits)
        assert len(step.chunks) <= limits.max_chunks and len(members) <= limits.max_running
        assert len(scheduler.running) == scheduler.ledger.owners <= limits.slots
        assert all(request.uncomputed == 1 and request.generated for request in step.decodes)
        assert all(0 < tokens <= request.uncomputed for request, tokens in step.chunks)
        seconds = step_s(step)
        scheduler.timer.observe(step.shape, seconds)
        now += seconds
        advanced = scheduler.complete(step, now, seconds)
        assert sum(r.computed for r in scheduler.running) <= scheduler.ledger.used_tokens <= limits.kv_tokens
        for request in advanced:
            if request.generated == request.max_output_tokens:
                live.remove(request)
                scheduler.remove(request)
    assert all(r.generated == r.max_output_tokens for r in requests if r not in cancelled)
    assert scheduler.idle and scheduler.ledger.used_tokens == 0


@pytest.mark.parametrize("policy", ["headway", "sarathi"])
@pytest.mark.parametrize("seed", range(3))
def test_urgent_requests_keep_their_targets_in_a_flood_and_the_flood_gets_the_rest(policy, seed):
    def flooded(arrivals):
        scheduler = scheduler_with(max_running=32, step_tokens=256, kv_tokens=10**6, policy=policy)
        for _ in range(96):
            scheduler.add(Request(64, 32, BULK))
        return play(
            scheduler, arrivals, 120, lambda r: r.urgency is BULK and scheduler.add(Request(64, 32, BULK))
        )

    dice = random.Random(seed)
    times = sorted(dice.uniform(5, 110) for _ in range(150))
    arrivals = [Request(dice.randint(10, 64), dice.randint(8, 50), URGENT, at) for at in times]
    steps = flooded(arrivals)
    assert sum(map(met, arrivals)) >= 0.99 * len(arrivals)
    assert sum(map(tokens_in, steps)) > 0.8 * sum(map(tokens_in, flooded([])))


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
    ended = []
    play(scheduler, [], 60, lambda r: ended.append(r) or scheduler.add(Request(20, 10, r.urgency)))
    assert sum(request.urgency is BULK for request in ended) / len(ended) == pytest.approx(0.05, abs=0.015)
