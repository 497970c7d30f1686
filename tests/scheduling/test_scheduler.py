import random

from hypothesis import given
from hypothesis import strategies as st

from control_plane.scheduling.policies import POLICIES, sarathi
from control_plane.scheduling.scheduler import StepScheduler
from control_plane.scheduling.steps import Request, StepLimits


def scheduler_with(*requests, max_running=8, step_tokens=10, kv_tokens=1000):
    scheduler = StepScheduler(StepLimits(max_running, step_tokens, kv_tokens, max_chunks=2), sarathi)
    for request in requests:
        scheduler.add(request)
    return scheduler


def advance(scheduler):
    step = scheduler.plan()
    for request in scheduler.complete(step):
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
    requests = [Request(dice.randint(1, 30), dice.randint(1, 10)) for _ in range(25)]
    unsent, live, cancelled = requests.copy(), [], set()
    while unsent or live:
        while unsent and (dice.random() < 0.3 or not live):
            live.append(unsent.pop())
            scheduler.add(live[-1])
        if dice.random() < 0.05:
            victim = live.pop(dice.randrange(len(live)))
            cancelled.add(victim)
            scheduler.remove(victim)
            continue
        step = scheduler.plan()
        members = step.decodes + [request for request, _ in step.chunks]
        assert members and len(set(members)) == len(members) and set(members) <= set(scheduler.running)
        assert len(step.decodes) + sum(tokens for _, tokens in step.chunks) <= limits.step_tokens
        assert len(step.chunks) <= limits.max_chunks and len(scheduler.running) <= limits.max_running
        assert all(request.uncomputed == 1 for request in step.decodes)
        assert all(0 < tokens <= request.uncomputed for request, tokens in step.chunks)
        advanced = scheduler.complete(step)
        assert sum(request.computed for request in live) <= scheduler.ledger.used_tokens <= limits.kv_tokens
        for request in advanced:
            if request.generated == request.max_output_tokens:
                live.remove(request)
                scheduler.remove(request)
    assert all(r.generated == r.max_output_tokens for r in requests if r not in cancelled)
    assert scheduler.idle and scheduler.ledger.used_tokens == 0
