"""Sizes a simulator's runs to the budget and to this machine, so that most of the time is left for trials."""

from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.tuning.budget import DEFAULT_BUDGET_S, Budget
from control_plane.tuning.search.simulator import Simulator
from control_plane.tuning.settings import Settings
from control_plane.tuning.simulation.performance_model import PerformanceModel

_TIMED_SHARE = 1 / 8


def affordable_simulator(
    performance: PerformanceModel[Settings], workload: Workload, mix: Mix, budget: Budget
) -> tuple[Simulator[Settings], float]:
    """With the seconds that one of its long runs takes."""
    effort = min(1.0, budget.total_s / DEFAULT_BUDGET_S)
    timed, settings = Simulator(performance, workload, mix, _TIMED_SHARE * effort), performance.base
    schedule = timed.schedule(settings, timed.long_run_requests).at_rate(timed.capacity_rps(settings) / 2)
    started_s = budget.spent_s
    timed.simulate(settings, schedule)
    whole_s = (budget.spent_s - started_s) * performance.long_run_requests / len(schedule)
    effort = min(effort, performance.long_run_share * budget.total_s / whole_s)
    return Simulator(performance, workload, mix, effort), effort * whole_s
