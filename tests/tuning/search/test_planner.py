"""Whole tunes and verifications in simulated time, against a truth that the tuner cannot see."""

from dataclasses import replace

import numpy as np
import pytest

from control_plane.tuning.search.estimate import COVERAGE, Estimate, Forecast
from control_plane.tuning.search.evidence import Tally
from control_plane.tuning.search.forecaster import CalibratedForecaster
from control_plane.tuning.search.ledger import Ledger
from control_plane.tuning.search.observation import Plan
from control_plane.tuning.search.planner import PRECISION, Planner, Standing, Verifier
from control_plane.tuning.search.simulator import Simulator
from tests.support.worlds import WIDTHS, World

MODELS = 200


@pytest.fixture(scope="module")
def tunes():
    """A row for each model. Every third has the budget for a proof."""
    rows = []
    for seed in range(MODELS):
        world = World(seed)
        budget_s = 240 if seed % 3 else 1800
        promise = world.tune(budget_s).promise()
        true_rps, (low_rps, high_rps) = world.true_rps(promise.settings), promise.interval_rps
        rows.append(
            {
                "is_proven": promise.is_proven,
                "is_false": world.true_miss_ratio(promise.settings, promise.rate_rps) > 1,
                "is_covered": low_rps <= true_rps <= high_rps,
                "share": promise.rate_rps / world.best_rps,
                "is_worse": true_rps < (1 - PRECISION) * world.true_rps(world.model.base),
                "spent": world.now_s / budget_s,
            }
        )
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def test_at_most_one_proof_in_twenty_is_false(tunes):
    assert tunes["is_proven"].sum() >= 40
    assert tunes["is_false"][tunes["is_proven"]].mean() <= 0.05


def test_the_interval_covers_the_truth_about_as_often_as_it_claims(tunes):
    # Chance alone moves the share of so many models by 0.02.
    assert COVERAGE - 0.04 <= tunes["is_covered"].mean() <= COVERAGE + 0.07


def test_the_median_promise_is_near_the_best_that_any_setting_carries(tunes):
    assert np.median(abs(tunes["share"] - 1)) <= 0.08


def test_the_settings_in_force_are_all_but_never_replaced_by_worse_ones(tunes):
    assert tunes["is_worse"].mean() <= 0.02


def test_a_tune_keeps_to_its_budget(tunes):
    assert tunes["spent"].max() <= 1


@pytest.mark.parametrize("seed", range(8))
def test_the_settings_in_force_run_first_and_on_the_challengers_arrivals(seed):
    world = World(seed)
    world.profile.base = WIDTHS[0]
    first, second, *_ = (seen.plan for seen in world.tune().ledger.observations)
    assert first.settings == WIDTHS[0] != second.settings
    assert second == replace(first, settings=second.settings)


@pytest.mark.parametrize("seed", range(8))
def test_a_stall_of_the_machine_does_not_throw_a_tune(seed):
    calm = World(seed, is_noisy=False).tune().promise()
    stalled = World(seed, is_noisy=False).tune(stalls_s=[0, 0, 3]).promise()
    assert stalled.rate_rps >= 0.9 * calm.rate_rps


@pytest.mark.parametrize("seed", range(6))
def test_a_promise_leaves_the_gateway_time_to_spare(seed):
    world = World(seed, is_noisy=False)
    usual_rps = world.tune().promise().rate_rps
    world = World(seed, is_noisy=False)
    world.gateway_s = 0.9 / usual_rps
    assert world.tune().promise().rate_rps * world.gateway_s == pytest.approx(0.69, abs=0.03)
    world = World(seed, is_noisy=False)
    world.gateway_s = 0.5 / usual_rps
    assert world.tune().promise().rate_rps == usual_rps


def ledger_of(world, observations=()):
    ledger = Ledger(CalibratedForecaster(world.simulator), world.mix)
    ledger.add(observations)
    return ledger


def test_evidence_adds_up_across_trials_but_not_from_a_comparison():
    world = World(3, is_noisy=False)
    width = WIDTHS[3]
    rate_rps = 0.8 * world.true_rps(width)
    trials = [world.run(Plan(width, rate_rps, 1000, seed)) for seed in range(30)]
    assert not ledger_of(world, trials[:1]).is_proven(width, rate_rps)
    assert ledger_of(world, trials).is_proven(width, rate_rps)
    assert not ledger_of(world, trials).is_proven(width, 1.01 * rate_rps)
    compared = [replace(seen, plan=replace(seen.plan, compares=True)) for seen in trials]
    assert not ledger_of(world, compared).is_proven(width, rate_rps)


def test_runs_on_other_requests_take_the_luck_out_of_a_forecast():
    world, width = World(4, is_noisy=False), WIDTHS[3]
    trial = world.run(Plan(width, 0.8 * world.true_rps(width), 1000, 0))
    single_rps, pooled_rps = [], []
    for seed in range(0, 2000, 100):
        simulator = Simulator(world.profile, world.workload, world.mix, 0.1, seed)
        forecaster = CalibratedForecaster(simulator)
        forecaster.learn([trial])
        pooled_rps.append(forecaster.forecast(width).goodput_rps)
        single_rps.append(simulator.forecast(width, simulator.long_run_requests).goodput_rps)
    assert np.std(pooled_rps) < 0.75 * np.std(single_rps)
    assert np.mean(pooled_rps) == pytest.approx(world.true_rps(width), rel=0.02)


def test_a_disturbed_trial_refutes_nothing():
    world, width = World(3, is_noisy=False), WIDTHS[3]
    rate_rps = 0.8 * world.true_rps(width)
    stalled = world.run(Plan(width, rate_rps, 3000, 0), stall_s=10)
    assert not ledger_of(world, [stalled]).is_refuted(width, rate_rps)
    assert ledger_of(world, [replace(stalled, disturbed=False)]).is_refuted(width, rate_rps)


def test_a_resumed_tune_builds_on_the_trials_before_it():
    world = World(3, is_noisy=False)
    first = world.tune(60)
    standing = Standing(first.standing.champion, first.standing.shares)
    resumed = Planner(ledger_of(world, first.ledger.observations), standing, 60, 1 << 20)
    assert resumed.promise().rate_rps == first.promise().rate_rps
    for _ in range(20):
        world.tune(60, resumed)
    assert resumed.promise().is_proven and not first.promise().is_proven


def verified(world, width, rate_rps):
    ledger, ends_s = ledger_of(world), world.now_s + 300
    verifier = Verifier(ledger, width, rate_rps, 300, world.seed << 16)
    while plan := verifier.next_trial(lambda: ends_s - world.now_s):
        ledger.add([world.run(plan)])
    return verifier.holds


def test_a_promise_is_verified_until_the_model_slows_by_a_fifth():
    before, after = [], []
    for seed in range(30):
        world = World(seed, is_noisy=False)
        promise = world.tune().promise()
        before.append(verified(world, promise.settings, promise.rate_rps))
        world.slowdowns *= 1.25
        after.append(verified(world, promise.settings, promise.rate_rps))
    assert np.mean(before) >= 0.9 and np.mean(after) <= 0.1


def test_trials_that_pass_just_past_the_capacity_do_not_raise_it():
    forecast = Forecast(100.0, 0.03, 100.0, 0.4, slope=50, burst=10, miss_ratio=0.5)
    # A lax SLA allows the refusals of a slight overload.
    assert Estimate(forecast, [(102.0, Tally(0.1, 3000, 60, 600))] * 4).goodput_rps < 101
    assert Estimate(forecast, [(130.0, Tally(0.1, 3000))] * 4).goodput_rps > 125
