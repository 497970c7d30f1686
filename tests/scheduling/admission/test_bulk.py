"""The guard, between simulated traffic and an engine that serves first come, first served."""

import numpy as np
import pytest

from control_plane.load.schedule import Schedule
from control_plane.scheduling.admission.bulk import BulkGuard
from control_plane.scheduling.admission.queue import Capacity
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.step import StepLimits
from control_plane.spec.mix import load_sla_mix
from control_plane.tuning.kinds.llm.performance import urgencies
from control_plane.tuning.simulation.costs import Curve, Speed, StepCost
from control_plane.tuning.simulation.gateway import simulate_gateway
from control_plane.tuning.simulation.steps import SimulatedLlm
from control_plane.tuning.storage.profiles import find_profile

MIX = load_sla_mix(["chat", "analytics"]).mix("m", streaming=True)
# Each with chat's rate, and its usual prompt and answer. Bulk prompts are four times as long.
MACHINES = {
    "cpu": (StepCost(Curve((0.0, 1000.0), (0.015, 0.6)), 0.001, 0, 0, [1.0]), 2, 32, 24),
    "gpu": (find_profile("a100-7b", None).performance.cost, 6, 250, 100),
}


def beside_a_flood(machine, seed, bulk_count=900, slowdown=1.0):
    """Chat's attainment once the guard has learnt the engine, and when the flood was done."""
    cost, rate_rps, prompt_tokens, output_tokens = MACHINES[machine]
    random, chats = np.random.default_rng(seed), 500
    at_s = np.concatenate([np.zeros(bulk_count), random.exponential(1 / rate_rps, chats).cumsum()])
    classes = (np.arange(len(at_s)) < bulk_count).astype(np.int64)
    prompts, outputs = (
        np.ceil(usual * random.lognormal(0, 0.4, len(at_s))).astype(np.int64)
        for usual in (prompt_tokens * (1 + 3 * classes), output_tokens)
    )
    schedule = Schedule(rate_rps, at_s, prompts, outputs, classes)
    limits = StepLimits(128, 2048, 2**30, 128, 2**20, False)
    engine = SimulatedLlm(
        schedule, outputs, urgencies(MIX), limits, POLICIES["sarathi"], cost, Speed().slowed(slowdown), 0
    )
    timings = simulate_gateway(schedule, MIX, engine, Capacity(130, 128, streams=True), 0, prompts, outputs)
    done_s = timings.whole_s(outputs)[:bulk_count].max()
    is_beside = (classes == 0) & (at_s > 10) & (at_s < done_s)
    return (timings.slo_ratio(MIX.classes[0].targets)[is_beside] <= 1).mean(), done_s


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("machine", MACHINES)
def test_chat_keeps_its_sla_and_the_flood_most_of_its_pace(machine, seed, monkeypatch):
    attainment, done_s = beside_a_flood(machine, seed)
    monkeypatch.setattr(BulkGuard, "admits", lambda *_: True)
    unguarded, unguarded_s = beside_a_flood(machine, seed)
    assert attainment >= 0.99 > 0.9 > unguarded
    assert done_s < 1.5 * unguarded_s


def test_on_an_engine_too_slow_for_chat_the_flood_is_not_held_back_for_nothing(monkeypatch):
    done_s = beside_a_flood("cpu", 0, 300, slowdown=10)[1]
    monkeypatch.setattr(BulkGuard, "admits", lambda *_: True)
    assert done_s < 1.5 * beside_a_flood("cpu", 0, 300, slowdown=10)[1]
