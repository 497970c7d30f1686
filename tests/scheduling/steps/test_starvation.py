"""One request, beside urgent callers who never stop."""

import random

import pytest

from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import Request, StepLimits, Urgency
from tests.support.steps import URGENT, advance, play, scheduler_with

BEST_EFFORT = Urgency(3, ttft_s=10, tpot_s=2, best_effort=True)


def ends_within(seconds, request, policy, kv_tokens):
    scheduler = StepScheduler(StepLimits(32, 512, kv_tokens, 3, 4096), POLICIES[policy])
    dice = random.Random(1)

    def urgent(now):
        return Request(*(dice.randint(size // 2, 3 * size // 2) for size in (100, 200)), URGENT, now)

    def call_again(ended):
        if ended is not request and request.generated < request.max_output_tokens:
            scheduler.add(urgent(ended.last_token_at))

    play(scheduler, [*(urgent(0) for _ in range(34)), request], seconds, call_again)
    return request.generated == request.max_output_tokens


@pytest.mark.parametrize("policy", ["headway", "sarathi"])
def test_a_promoted_request_that_is_evicted_keeps_its_turn(policy):
    assert ends_within(900, Request(200, 300, Urgency(2, 2, 0.5, 0.15), 20), policy, 4096)


@pytest.mark.parametrize("urgency", [Urgency(), Urgency(tpot_s=0.1)])
@pytest.mark.parametrize(("now", "urgent_goes_first"), [(1, True), (20, False)])
def test_a_request_without_a_ttft_is_not_passed_over_for_ever(urgency, now, urgent_goes_first):
    old, urgent = Request(100, 1, urgency), Request(100, 1, URGENT, now)
    step = scheduler_with(old, urgent, policy="headway").plan(now)
    assert step.chunks[0][0] is (urgent if urgent_goes_first else old)


def test_the_kv_that_an_aged_prompt_waits_for_goes_to_no_later_one():
    scheduler = StepScheduler(StepLimits(32, 2048, 1000, 3, 1000), POLICIES["headway"])
    scheduler.add(holder := Request(400, 200))
    advance(scheduler)
    # Both have missed. Only the later one fits beside the holder.
    scheduler.add(aged := Request(700, 1, URGENT, -10))
    scheduler.add(later := Request(10, 1, URGENT, -5))
    # The timely prompts that overtake them earn the older one its turn.
    for _ in range(150):
        scheduler.add(Request(100, 1, URGENT))
        advance(scheduler)
    while holder.generated < 200:
        advance(scheduler)
    assert not later.generated
    advance(scheduler)
    assert aged.generated


@pytest.mark.parametrize(("short_comes_at", "short_goes_first"), [(1, True), (10, False)])
def test_a_short_best_effort_prompt_overtakes_a_long_one_for_a_while(short_comes_at, short_goes_first):
    long, short = Request(128, 1, BEST_EFFORT), Request(16, 1, BEST_EFFORT, short_comes_at)
    step = scheduler_with(long, short, policy="headway").plan(10)
    assert step.chunks[0][0] is (short if short_goes_first else long)
