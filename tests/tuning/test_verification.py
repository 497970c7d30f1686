"""The choice of live trials, in simulated time, against a model whose true goodput is known."""

import pytest

from control_plane.spec.mix import Mix
from control_plane.spec.sla import Targets
from control_plane.tuning.budget import Budget, OutOfTime
from control_plane.tuning.result import Trial
from control_plane.tuning.search.attempts import Attempt
from control_plane.tuning.search.candidates import Prediction
from control_plane.tuning.search.verification import Verification


class World:
    """Plays the live model, its twin and the search. It never learns, which is the hardest case."""

    mix = Mix.single(Targets(0.99, ttft_s=0.5))
    trial_s, prediction_s = 25, 0.1

    def __init__(self, predicted_rps, true_rps, budget_s=360, capacity_rps=None, unlucky_first=False):
        self.now, self.true_rps, self.unlucky = 0.0, true_rps, unlucky_first
        self.twin, self.made, self.first_rps = self, [], predicted_rps
        self.prediction = Prediction(
            "settings", predicted_rps, capacity_rps or 1.5 * predicted_rps, answer_s=1
        )
        self.budget = Budget("model", budget_s, lambda: self.now)
        self.verification = Verification(self, self, [self.prediction], self.budget)

    def predict(self, settings):
        return self.prediction

    def shares_costs(self, one, other):
        return True

    def activation_s(self, settings):
        return 0

    def make(self, settings, rate_rps, count, limit_s, stop_early):
        passed = rate_rps <= self.true_rps and not self.unlucky
        misses = 0 if passed else 1 if self.unlucky else max(4, count // 20)
        self.unlucky = False
        self.now += count / rate_rps * (1 if passed else 0.5) + 1
        trial = Trial(rate_rps, count, max(0, count - misses), passed, "", {}, None)
        refutes, reached_s = (
            not passed and (count >= 300 or misses > 1),
            {"ttft": 0.5 * rate_rps / (self.true_rps or 1)},
        )
        self.made.append(Attempt(settings, trial, refutes, self.first_rps, reached_s=reached_s))
        return self.made[-1]


def test_a_right_prediction_needs_one_trial():
    world = World(100, 100)
    assert world.verification.prove().trial.rate_rps == 95
    assert len(world.verification.attempts) == 1


def test_a_first_pass_with_room_to_spare_is_followed_by_one_higher_rate():
    world = World(100, 130)
    assert world.verification.prove().trial.rate_rps == pytest.approx(103.55)
    assert len(world.verification.attempts) == 2


@pytest.mark.parametrize("true_rps", [95, 80, 64, 50, 35, 20])
def test_a_hopeful_prediction_ends_neither_above_the_truth_nor_far_below(true_rps):
    world = World(100, true_rps)
    proof = world.verification.prove().trial
    assert true_rps / 1.3 < proof.rate_rps <= true_rps and proof.requests >= 300
    assert world.budget.left_s >= 0


@pytest.mark.parametrize("rate_rps", [0.92, 1, 1.15, 1.5, 3])
def test_a_full_sample_is_taken_whenever_it_fits(rate_rps):
    world = World(rate_rps, rate_rps)
    assert world.verification.prove().trial.requests >= 300 and world.budget.left_s >= 0


def test_a_short_budget_gives_a_small_sample():
    proof = World(2, 2, budget_s=60).verification.prove().trial
    assert proof.rate_rps == 1.9 and 50 < proof.requests < 120


def test_one_miss_in_a_small_sample_does_not_cap_the_result():
    assert World(2, 2, budget_s=120, unlucky_first=True).verification.prove().trial.rate_rps == 1.9


def test_too_little_time_is_not_called_an_impossible_sla():
    with pytest.raises(OutOfTime, match="raise --budget"):
        World(0.03, 0.03, budget_s=60, capacity_rps=2).verification.prove()


@pytest.mark.parametrize("predicted_rps", [0, 100])
def test_an_sla_that_a_light_load_misses_is_impossible(predicted_rps):
    world = World(predicted_rps, 0, capacity_rps=150)
    assert world.verification.prove() is None and world.verification.tried_light_load


def test_a_live_proof_overrules_a_hopeless_prediction():
    assert World(0, 110, capacity_rps=1000).verification.prove().trial.rate_rps == 100


@pytest.mark.parametrize("gloomy_rps", [0, 30])
def test_one_stall_that_ruins_the_cost_model_does_not_ruin_the_result(gloomy_rps):
    world = World(100, 100, unlucky_first=True)
    world.prediction = Prediction("settings", gloomy_rps, 150, answer_s=1)
    assert world.verification.prove().trial.rate_rps > 80
