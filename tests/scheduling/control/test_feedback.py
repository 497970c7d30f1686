import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from control_plane.scheduling.control.feedback import BOUNDS, WINDOW_S, EngineReading, Feedback
from control_plane.scheduling.control.observations import RequestRecord
from control_plane.scheduling.control.probation import MissCount, has_failed
from control_plane.scheduling.control.traffic import Drift
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.step import Request, StepLimits, Urgency
from control_plane.tuning.simulation.costs import Curve, StepCost
from control_plane.tuning.simulation.steps import SimulatedEngine

COST = StepCost(Curve((0.0, 512.0), (0.03, 0.3)), 0.001, 0.0, 0.0, [1.0])


def served(now, first_slo_ratio, tpot_slo_ratio=0.0, queue_share=0.0, tokens=100):
    met = max(first_slo_ratio, tpot_slo_ratio) <= 1
    first_s = first_slo_ratio / 2
    return RequestRecord(
        now - 1,
        now,
        "chat",
        "ok",
        met,
        0.01,
        queue_share * first_s,
        first_s,
        0,
        first_slo_ratio,
        tpot_slo_ratio,
        tokens,
        20,
        replica="a",
    )


def steer(prompt_tokens, *, is_on, seconds=240, policy="headway"):
    """The engine's own scheduler under the loop. Returns what was served, and the changes."""
    engine, draw = (
        SimulatedEngine(StepLimits(16, 24, 100_000, 3, 4096), POLICIES[policy], COST),
        random.Random(0),
    )
    feedback = Feedback({"step_token_budget": 24, "max_running_requests": 16}, 0)
    done, changes, arrives_at = [], [], 0.0
    for now in range(2, seconds, 2):
        steps, full_steps, ended = engine.steps, engine.full_steps, []
        while arrives_at < now:
            ended += engine.run_until(arrives_at)
            engine.add(
                Request(
                    round(prompt_tokens(now) * draw.uniform(0.6, 1.4)), 20, Urgency(1, 0.5, 0.1), arrives_at
                )
            )
            arrives_at += draw.expovariate(1.5)
        for request in ended + engine.run_until(now):
            ttft_s, tpot_s = engine.times_s(request)
            record = served(request.last_token_at, ttft_s / 0.5, tpot_s / 0.1, tokens=request.prompt_tokens)
            done.append(record._replace(arrived_at=request.arrived_at))
        full = (engine.full_steps - full_steps) / max(engine.steps - steps, 1)
        reading = EngineReading(0.04, full, engine.scheduler.ledger.owners, 0.1, 0)
        recent = [record for record in done[-100:] if record.ended_at > now - WINDOW_S]
        if is_on and (change := feedback.observe(now, recent, reading)):
            changes.append(change)
            engine.scheduler.adjust(*feedback.values.values())
    return done, changes


@pytest.mark.parametrize("policy", ["headway", "sarathi"])
def test_it_restores_attainment_within_30s_of_prompts_tripling(policy):
    def attainment(is_on):
        done, _ = steer(lambda now: 50 if now < 60 else 150, is_on=is_on, policy=policy)
        late = [record.met for record in done if record.arrived_at > 90]
        return sum(late) / len(late)

    assert attainment(False) < 0.9
    assert attainment(True) >= 0.99


def test_it_leaves_steady_traffic_alone():
    assert steer(lambda _: 50, is_on=True, seconds=900)[1] == []


def test_after_a_long_calm_it_goes_back_to_the_config():
    _, changes = steer(lambda now: 150 if now < 60 else 30, is_on=True, seconds=700)
    assert max(change.after for change in changes) > 24
    assert changes[-1].after == 24


@given(st.integers(0, 10**6), st.booleans())
def test_whatever_it_sees_it_stays_in_bounds_and_settles(seed, is_llm):
    draw = random.Random(seed)
    configured = {"step_token_budget": 256, "max_running_requests": 16} if is_llm else {"max_in_flight": 16}
    feedback, changes = Feedback(configured, 0), []
    for now in range(2, 400, 4):
        kind = draw.choice([(1.5, 0, 0.95), (0.3, 1.5, 0), (1.5, 0, 0), (0.1, 0.1, 0)])
        reading = EngineReading(0.05, draw.random(), draw.randint(1, 32), draw.random(), draw.randint(0, 1))
        changes += filter(
            None, [feedback.observe(now, [served(now, *kind)] * 4, draw.choice([reading, None]))]
        )
        for setting, value in feedback.values.items():
            assert BOUNDS[setting][0] <= value / configured[setting] <= BOUNDS[setting][1]
    for setting in configured:
        ups = [change.after > change.before for change in changes if change.setting == setting]
        assert sum(one != other for one, other in itertools.pairwise(ups)) <= 2


@pytest.mark.parametrize(("queue_share", "after"), [(0.95, 24), (0.0, 10), (0.6, None)])
def test_the_in_flight_limit_moves_by_where_the_time_goes(queue_share, after):
    change = Feedback({"max_in_flight": 16}, 0).observe(10, [served(10, 1.2, 0, queue_share)] * 20, None)
    assert (change and change.after) == after


@pytest.mark.parametrize("delay", ["preparing_s", "stalled_s"])
def test_the_model_is_not_blamed_for_the_gateways_own_delay(delay):
    def change(seconds):
        late = served(20, 1.5)._replace(**{delay: seconds})
        return Feedback({"max_in_flight": 16}, 0).observe(20, [late] * 40, None)

    assert change(0.0)
    assert not change(0.7)


def test_a_full_cache_that_evicts_lowers_the_cap():
    feedback = Feedback({"step_token_budget": 256, "max_running_requests": 30}, 0)
    change = feedback.observe(10, [served(10, 2)] * 9, EngineReading(0.05, 1, 30, 0.99, 4))
    assert (change.setting, change.after) == ("max_running_requests", 20)
    assert "99% full" in change.reason


def test_drift_is_told_once_and_only_when_it_lasts():
    drift = Drift((100, 20))
    lengths = [100] * 5 + [300] * 3 + [100] * 2 + [300] * 20
    told = [(now, drift.observe(now, [served(now, 0.1, tokens=n)] * 20, 5)) for now, n in enumerate(lengths)]
    assert [notice for notice in told if notice[1]] == [(15, "prompts average 300 tokens, not 100")]


@pytest.mark.parametrize(
    ("misses", "reference_misses", "early", "at_the_end"),
    [
        (0, 0, False, False),
        (4, 0, False, False),
        (20, 0, False, True),
        (60, 0, True, True),
        (60, 55, False, False),
        (99, 50, True, True),
    ],
)
def test_probation_blames_only_misses_beyond_chance_and_the_config_before(
    misses, reference_misses, early, at_the_end
):
    tried, reference = MissCount(100, misses, 1), MissCount(100, reference_misses, 1)
    assert has_failed(tried, reference, at_the_end=False) is early
    assert has_failed(tried, reference, at_the_end=True) is at_the_end


def test_probation_counts_invalid_and_failed_requests_but_not_late_best_effort_ones():
    late_bulk, failed_bulk = (
        RequestRecord(0, 1, "bulk", "ok", False),
        RequestRecord(0, 1, "bulk", "failed", False),
    )
    invalid, left = (
        RequestRecord(0, 0, "chat", "invalid", None),
        RequestRecord(0, 1, "chat", "cancelled", None, 0.01),
    )
    tally = MissCount.of([late_bulk, failed_bulk, invalid, left], overdue=2)
    assert (tally.requests, tally.misses) == (5, 4)
