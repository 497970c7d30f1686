import math

import pytest

from control_plane.tuning.budget import Budget, BudgetLimit
from control_plane.tuning.search.ledger import Ledger
from control_plane.tuning.search.planner import Verifier
from tests.support.worlds import World


@pytest.mark.parametrize(
    ("written", "limit"),
    [("90s", (90, None)), ("12 trials", (240, 12)), ("1trial", (240, 1)), (" 3 Trials of 2s", (16, 3))],
)
def test_a_budget_is_a_time_or_a_number_of_trials(written, limit):
    assert BudgetLimit.parse(written) == BudgetLimit(*limit)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("5s", "at least 10s"),
        ("12", "needs a unit"),
        ("1.5 trials", "like '12 trials'"),
        ("1001 trials", "from 1 to 1,000"),
        ("2 trials of 5", "needs a unit"),
        ("2 trials of 1ms", "of 1s to 1h"),
    ],
)
def test_a_bad_budget_is_refused(written, words):
    with pytest.raises(ValueError, match=words):
        BudgetLimit.parse(written)


def test_a_budget_in_trials_has_no_deadline():
    budget = Budget("m", BudgetLimit.parse("2 trials of 1s"), iter(range(0, 10**6, 1000)).__next__)
    assert budget.spent_s > budget.total_s and budget.left_s == math.inf
    assert "the budget of 2 trials ran out" in str(budget.exhausted("passed"))


def tuned(world, trials):
    planner = world.planner(240, trials)
    while plan := planner.next_trial(lambda: math.inf, lambda _: 0.0):
        planner.observe(world.run(plan))
    return planner


@pytest.mark.parametrize("trials", [2, 4, 12])
def test_a_tune_keeps_to_its_trials_and_ends_with_a_rate_that_passed(trials):
    for seed in range(10):
        planner = tuned(World(seed), trials)
        assert len(planner.ledger.observations) <= trials
        assert planner.promise() or planner.is_hopeless


def test_a_verification_that_cannot_be_settled_ends_with_its_last_trial():
    world = World(3, is_noisy=False)
    ledger = tuned(world, 2).ledger
    width = ledger.observations[0].plan.settings
    ledger, rate_rps = Ledger(ledger.forecaster, world.mix), 0.9 * world.true_rps(width)
    verifier = Verifier(ledger, width, rate_rps, 8, 0, max_trials=3)
    while plan := verifier.next_trial(lambda: math.inf):
        ledger.add([world.run(plan)])
    assert len(ledger.observations) == 3 and not verifier.is_settled
