"""Simulations are sized to the machine, by a clock that only they move."""

import pytest

from control_plane.tuning.budget import Budget, BudgetLimit
from control_plane.tuning.commands.effort import affordable_simulator
from tests.support.worlds import World


@pytest.mark.parametrize(
    ("request_s", "budget_s", "requests"), [(1e-5, 240, 20_000), (1e-4, 240, 8000), (1e-5, 60, 5000)]
)
def test_a_slow_machine_or_a_short_budget_gets_shorter_runs(request_s, budget_s, requests):
    world, simulated = World(0), []
    simulate = world.profile.simulate

    def timed(settings, schedule, *more):
        simulated.append(len(schedule))
        return simulate(settings, schedule, *more)

    world.profile.simulate = timed
    budget = Budget("queue", BudgetLimit(budget_s), lambda: request_s * sum(simulated))
    simulator, long_run_s = affordable_simulator(world.profile, world.workload, world.mix, budget)
    assert simulator.long_run_requests == pytest.approx(requests, abs=1)
    assert long_run_s == pytest.approx(requests * request_s)
