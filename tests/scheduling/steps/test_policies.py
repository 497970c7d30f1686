"""What sets each policy apart."""

import itertools
import random

import pytest

from control_plane.scheduling.steps.policies.headway import MAX_WAIT_TTFTS
from control_plane.scheduling.steps.policies.outlook import MAX_GAP_TPOTS
from control_plane.scheduling.steps.step import Request, Urgency
from tests.support.policy_family import case, settings_passing
from tests.support.steps import URGENT, advance, met, play, scheduler_with, step_s


def timed(policy, **limits):
    """Its timer has seen steps of several shapes."""
    scheduler = scheduler_with(
        policy=policy, **{"max_running": 32, "step_tokens": 256, "kv_tokens": 10**6} | limits
    )
    for decodes, tokens in [(1, 0), (8, 0), (0, 100), (4, 30), (0, 10), (9, 250)] * 30:
        scheduler.timer.observe((decodes, tokens, 0, 0), 0.02 + 0.002 * decodes + 0.0015 * tokens)
    return scheduler


def after_a_first_step(policy):
    first, second = Request(4, 3), Request(50, 3)
    scheduler = scheduler_with(first, policy=policy)
    advance(scheduler)
    advance(scheduler)
    scheduler.add(second)
    return scheduler, first, second


def test_static_admits_nobody_until_its_batch_is_done():
    scheduler, first, second = after_a_first_step("static")
    assert [advance(scheduler) for _ in range(2)] == [([first], []), ([], [(second, 50)])]


def test_orca_adds_a_whole_prompt_to_the_decodes_and_reserves_its_answer():
    scheduler, first, second = after_a_first_step("orca")
    assert advance(scheduler) == ([first], [(second, 50)])
    assert scheduler.ledger.used_tokens == 53


def test_vllm_pauses_the_decodes_for_a_prompt():
    scheduler, first, second = after_a_first_step("vllm")
    assert [advance(scheduler) for _ in range(2)] == [([], [(second, 50)]), ([first, second], [])]


def test_slai_takes_the_shortest_prompt_first_and_puts_off_a_decode_that_is_not_due():
    stream, long, short = Request(2, 9, URGENT), Request(30, 9, URGENT), Request(6, 9, URGENT)
    scheduler = scheduler_with(stream, policy="slai")
    advance(scheduler)
    scheduler.add(long)
    scheduler.add(short)
    assert advance(scheduler) == ([], [(short, 6), (long, 4)])


def test_fair_spends_the_slack_of_an_early_first_token():
    stream, prompt = Request(2, 20, URGENT), Request(150, 1, URGENT, arrived_at=0.01)
    steps = play(timed("fair"), [stream, prompt], 9)
    assert steps[1].chunks == [(prompt, 150)] and step_s(steps[1]) > 2 * URGENT.tpot_s


def test_memory_sla_lowers_its_cap_until_steps_meet_the_target():
    flood = [Request(1, 20, Urgency(tpot_s=0.06)) for _ in range(2000)]
    steps = play(timed("memory-sla", max_running=64), flood, 60)[-200:]
    assert sum(map(step_s, steps)) / len(steps) == pytest.approx(0.06, rel=0.2)


def test_wait_holds_a_stream_until_a_request_comes_or_its_flush():
    scheduler = scheduler_with(stream := Request(2, 9, URGENT), policy="wait")
    advance(scheduler)
    step = scheduler.plan(0.001)
    assert not step and step.retry_at == 0.025
    assert scheduler.plan(0.025).decodes == [stream]


def test_headway_sets_one_long_prompt_aside_to_save_several_short_ones():
    def hits(policy):
        requests = [Request(tokens, 1, URGENT) for tokens in (190, 70, 70, 70)]
        play(timed(policy), requests, 9)
        assert all(request.generated for request in requests)
        return list(map(met, requests))

    assert hits("headway") == [False, True, True, True]
    assert sum(hits("sarathi")) < 3


def test_headway_spends_little_on_requests_that_have_missed_until_they_have_waited_their_longest():
    dice, patient = random.Random(0), Urgency(1, ttft_s=3, tpot_s=0.1)
    overload = [Request(dice.randint(10, 60), 10, patient, n / 25) for n in range(1500)]
    hopeless = Request(190, 2, Urgency(1, ttft_s=0.1, tpot_s=0.1))
    play(timed("headway"), [hopeless, *overload], MAX_WAIT_TTFTS * patient.ttft_s)
    assert 0 < hopeless.first_token_at < MAX_WAIT_TTFTS * 0.1 + 1
    ended = [request for request in overload if request.generated == 10]
    assert sum(map(met, ended)) > 0.75 * len(ended) > 400


def test_headway_bounds_the_wait_of_a_request_that_has_missed():
    # The short ones alone keep the engine busy.
    short = [Request(30, 1, URGENT, n / 19) for n in range(300)]
    long = Request(199, 1, Urgency(1, ttft_s=0.2), 1)
    play(timed("headway"), [*short[:19], long, *short[19:]], 99)
    assert 0 < long.first_token_at - long.arrived_at < MAX_WAIT_TTFTS * 0.2 + 0.5


@pytest.mark.parametrize(("usual_tokens", "borrows"), [(60, True), (5, False)])
def test_headway_borrows_from_streams_only_if_answers_like_theirs_have_lasted(usual_tokens, borrows):
    scheduler = timed("headway")
    for _ in range(50):
        scheduler.add(earlier := Request(1, 100, URGENT))
        earlier.generated = usual_tokens
        scheduler.remove(earlier)
    # They all ask for 100 tokens, which says nothing of when they will end.
    streams, prompt = [Request(1, 100, URGENT) for _ in range(12)], Request(190, 1, URGENT, 0.03)
    play(scheduler, [*streams, prompt], 9)
    assert met(prompt) == borrows


def test_headway_adds_nothing_to_a_step_that_would_make_a_prompt_in_it_late():
    first, second = Request(190, 1, URGENT), Request(190, 1, Urgency(1, ttft_s=5))
    play(timed("headway", step_tokens=512), [first, second], 9)
    assert met(first) and met(second)


@pytest.mark.parametrize("seed", [3, 8, 31])
def test_no_other_policy_is_ahead_of_headway(seed):
    """Cases with a tight TTFT, of the family that `make bench` runs whole."""
    comparison = case(seed, 400)
    goodput_rps, _ = comparison.climb(comparison.performance.base, comparison.schedule, 0)
    assert not list(settings_passing(comparison, 1.03 * goodput_rps))


def test_headway_tries_a_prompt_that_only_may_be_on_time_if_no_other_needs_the_time():
    """Its steps are noisy, and its longest prompts take nearly the whole TTFT."""
    comparison = case(13)
    assert comparison.passing(comparison.performance.base, comparison.schedule, 1.728)


@pytest.mark.parametrize("seed", range(3))
def test_headway_bounds_the_gap_between_tokens(seed):
    dice, scheduler = random.Random(seed), timed("headway", step_tokens=2000)
    times = sorted(dice.uniform(0, 40) for _ in range(150))
    requests = [Request(dice.choice([10, 30, 150]), dice.randint(2, 50), URGENT, at) for at in times]
    steps = play(scheduler, requests, 999)
    ends = list(itertools.accumulate(map(step_s, steps)))
    for request in requests:
        own = [at for at, step in zip(ends, steps, strict=True) if request in step.decodes]
        assert all(b - a <= MAX_GAP_TPOTS * URGENT.tpot_s for a, b in itertools.pairwise(own))


def test_headway_still_batches_when_no_step_is_quick_enough_for_the_target():
    requests = [Request(10, 30, Urgency(1, ttft_s=5, tpot_s=0.001), n / 10) for n in range(20)]
    steps = play(timed("headway"), requests, 99)
    assert max(len(step.decodes) for step in steps) > 10
