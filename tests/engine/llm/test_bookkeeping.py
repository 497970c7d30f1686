import time

import pytest

from control_plane.engine.llm.bookkeeping import Steering
from control_plane.model_contract.hints import LEASE_S, Adjustment
from control_plane.scheduling.steps.step import Request
from tests.support.steps import BULK, URGENT, scheduler_with


def test_an_adjustment_lapses_with_its_lease():
    steering = Steering(scheduler := scheduler_with(step_tokens=10), [])
    before = time.perf_counter()
    steering.adjust(Adjustment(step_token_budget=40))
    steering.enforce(before)
    assert scheduler.token_budget == 40
    steering.enforce(time.perf_counter() + LEASE_S)
    assert scheduler.token_budget == 10


def test_yielding_work_rests_after_a_step_until_urgent_work_comes():
    steering = Steering(scheduler_with(), requests := [Request(1, 1, BULK)])
    now = time.perf_counter()
    steering.adjust(Adjustment(yields_from=2, percent_of_time=25))
    assert steering.enforce(now) == 0
    steering.stepped(now, 0.1)
    assert steering.enforce(now + 0.1) == pytest.approx(0.3)
    assert steering.enforce(now + 0.5) == 0
    requests.append(Request(1, 1, URGENT))
    assert steering.enforce(now + 0.1) == 0
