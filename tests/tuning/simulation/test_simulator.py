from dataclasses import replace

import numpy as np
import pytest

from control_plane.load.schedule import LengthLimits, Schedule, draw_schedule, sample_schedule
from control_plane.scheduling.admission.queue import Capacity
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import StepLimits, Urgency
from control_plane.spec.mix import Mix
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Workload
from control_plane.tuning.simulation.calibration import joined, replay
from control_plane.tuning.simulation.costs import BatchCost, Curve, Speed, StepCost
from control_plane.tuning.simulation.dynamic_batcher import Batcher, SimulatedBatchers
from control_plane.tuning.simulation.gateway import simulate_gateway
from control_plane.tuning.simulation.steps import SimulatedLlm, simulate_steps

TEN_PLUS_ONE_EACH = Curve((0, 100), (10, 110))
HALF_PER_SECOND = Targets(0.99, latency_s=0.5)
BEST_EFFORT = Mix.single(Targets(None, latency_s=1))


def schedule_of(at_s, prompts=1, outputs=0):
    ones = np.ones(len(at_s), np.int64)
    return Schedule(1, np.array(at_s, float), ones * prompts, ones * outputs, 0 * ones)


def batch_ends(schedule, batcher, levels=()):
    server = SimulatedBatchers(
        [(batcher, BatchCost(TEN_PLUS_ONE_EACH, 1))], schedule.prompt_tokens, Speed(), 0, levels
    )
    return schedule.at_s + through_gateway(schedule, server, Capacity(1 << 20, 1 << 20)).first_output_s


def through_gateway(schedule, server, capacity, mix=BEST_EFFORT, request_s=0):
    ones = np.ones(len(schedule), np.int64)
    return simulate_gateway(schedule, mix, server, capacity, request_s, ones, 0 * ones)


def test_steps_worked_by_hand():
    cost = StepCost(TEN_PLUS_ONE_EACH, decode_s=0, decode_context_s=0, chunk_attention_s=0, jitter=[1])
    timings = simulate_steps(
        schedule_of([0, 5], [4, 9], [3, 2]), StepLimits(4, 8, 99, 2, 99), POLICIES["sarathi"], cost
    )
    # Steps end at 14 (4 tokens), 32 (1 + 7), 45 (1 + 2) and 56 (1).
    assert timings.first_output_s.tolist() == [14, 40]
    assert timings.tpot_s.tolist() == [15.5, 11]


@pytest.mark.parametrize("policy", ["static", "orca", "vllm", "sarathi"])
def test_skipping_ahead_over_like_steps_changes_nothing(policy, monkeypatch):
    schedule = draw_schedule(Workload(), LengthLimits(300, True), 200, 0.003, np.random.default_rng(0))
    cost = StepCost(TEN_PLUS_ONE_EACH, 0.5, 0.01, 0.001, [0.9, 1.0, 1.2])
    arguments = schedule, StepLimits(6, 32, 300, 2, 300), POLICIES[policy], cost
    quick = simulate_steps(*arguments)
    monkeypatch.setattr(StepScheduler, "repeats", lambda self, step: 1)
    slow = simulate_steps(*arguments)
    assert np.allclose([quick.first_output_s, quick.tpot_s], [slow.first_output_s, slow.tpot_s])


@pytest.mark.parametrize(
    ("batcher", "done_at"),
    [
        (Batcher(8, (), 0, 1), [11, 24, 24, 24]),
        (Batcher(8, (2,), 0, 1), [11, 23, 23, 34]),
        (Batcher(8, (4,), 5, 1), [17, 17, 17, 17]),
        (Batcher(8, (8,), 1.5, 1), [13.5, 13.5, 25.5, 25.5]),
        (Batcher(8, (1,), 0, 2), [11, 12, 22, 23]),
    ],
)
def test_batches_worked_by_hand(batcher, done_at):
    schedule = schedule_of([0, 1, 2, 3])
    assert batch_ends(schedule, batcher).tolist() == done_at


def long_batch_ends(at_s, batcher):
    """In milliseconds, with batches of 100 ms. The tests that use it expect what a real Triton does."""
    schedule = schedule_of(np.array(at_s) / 1000)
    stages = [(batcher, BatchCost(Curve((0, 8), (0.1, 0.1)), 1))]
    server = SimulatedBatchers(stages, schedule.prompt_tokens, Speed())
    ends = schedule.at_s + through_gateway(schedule, server, Capacity(99, 99)).first_output_s
    return np.rint(1000 * ends).tolist()


def test_with_a_delay_a_request_misses_a_batch_that_has_room_for_it():
    assert long_batch_ends([0, 20, 50, 60], Batcher(8, (), 0.01, 1)) == [110, 210, 310, 310]
    assert long_batch_ends([0, 20, 50, 60], Batcher(8, (), 0, 1)) == [100, 200, 200, 200]


def test_with_a_delay_waiting_batches_merge_past_the_preferred_size():
    assert long_batch_ends([0, 20, 21, 22, 23, 24, 25], Batcher(8, (2,), 0.01, 1)) == [110, *[210] * 5, 310]


def test_a_batch_that_waits_for_an_instance_closes_at_the_first_preferred_size():
    assert long_batch_ends([0, 1, 2, 3, 4], Batcher(8, (2, 4), 0, 1)) == [100, 200, 200, 300, 300]


def test_a_request_of_another_shape_closes_a_batch():
    schedule = schedule_of([0, 1, 2, 3, 4], [1, 1, 1, 2, 1])
    assert batch_ends(schedule, Batcher(8, (), 0, 1, sizes_mix=False)).tolist() == [11, 23, 23, 35, 46]


def test_an_urgent_request_takes_the_first_turn_after_it_arrives():
    ends = batch_ends(schedule_of([0, 1, 2, 15]), Batcher(1, (), 0, 1), levels=[2, 2, 2, 1])
    assert ends.tolist() == [11, 22, 44, 33]


def misses_of_a_model_that_sleeps(rate_rps, mix):
    """30 ms a batch and 20 ms a row, as a share of those that 99% within 500 ms allows."""
    limits, random = LengthLimits(9, False, (1,)), np.random.default_rng(0)
    schedule = draw_schedule(Workload(), limits, 30_000, rate_rps, random)
    stages = [(Batcher(8, (), 0, 1), BatchCost(Curve((0, 8), (0.03, 0.19)), 1))]
    server = SimulatedBatchers(stages, schedule.prompt_tokens, Speed())
    return through_gateway(schedule, server, Capacity(16, 8), mix).misses(HALF_PER_SECOND) / 300


def test_a_model_that_sleeps_carries_what_it_does_live():
    """Live, it holds 33 requests a second with room, and its goodput is near 35."""
    mix = Mix.single(HALF_PER_SECOND)
    assert misses_of_a_model_that_sleeps(34, mix) < 1 < misses_of_a_model_that_sleeps(37.5, mix)


def test_the_gateway_saves_a_backlog_by_refusing_a_few():
    refusing, waiting = (
        misses_of_a_model_that_sleeps(41, mix) for mix in (Mix.single(HALF_PER_SECOND), BEST_EFFORT)
    )
    assert 2 * refusing < waiting


@pytest.mark.parametrize("slowdowns", [(1.0,), (0.7,), (1.8,), (1.0, 1.0, 1.4, 1.4, 1.0, 1.0)])
def test_a_replay_finds_how_fast_the_machine_ran_and_when(slowdowns):
    schedule = sample_schedule(Workload(), LengthLimits(9, False, (1,)), 1200, 20, 0)
    stages = [(Batcher(8, (), 0, 1), BatchCost(Curve((0, 8), (0.02, 0.1)), 1))]

    def simulate(speed):
        return through_gateway(
            schedule, SimulatedBatchers(stages, schedule.prompt_tokens, speed), Capacity(16, 8)
        )

    found = replay(schedule, simulate(Speed(slowdowns, 10)), simulate).speed
    assert found.mean_slowdown == pytest.approx(np.mean(slowdowns), rel=0.03)
    assert found.slowdown_at(30) == pytest.approx(max(slowdowns), rel=0.05)
    assert found.slowdown_at(5) == pytest.approx(min(slowdowns), rel=0.05)


@pytest.mark.parametrize("jitter", [0.0, 0.15, 0.3])
def test_a_replay_finds_how_much_batches_vary(jitter):
    schedule = sample_schedule(Workload(), LengthLimits(9, False, (1,)), 4000, 10, 0)
    stages = [(Batcher(8, (), 0, 1), BatchCost(Curve((0, 8), (0.05, 0.1)), 1))]

    def simulate(speed):
        return through_gateway(
            schedule, SimulatedBatchers(stages, schedule.prompt_tokens, speed), Capacity(16, 8)
        )

    found = joined([replay(schedule, simulate(Speed(jitter=jitter)), simulate)])
    assert found.jitter == pytest.approx(jitter, rel=0.25, abs=0.03)


def test_a_shared_prefix_is_computed_once():
    cost = StepCost(TEN_PLUS_ONE_EACH, 0, 0, 0, [1])
    schedule = replace(schedule_of([0, 1000, 2000], 80, 1), prefixes=[((7, 64),), ((7, 64),), ((8, 64),)])
    limits = StepLimits(4, 100, 999, 2, 999)
    server = SimulatedLlm(
        schedule, schedule.output_tokens, [Urgency()], limits, POLICIES["sarathi"], cost, Speed(), 999
    )
    assert through_gateway(schedule, server, Capacity(4, 4)).first_output_s.tolist() == [90, 26, 90]


def test_an_unbatched_model_waits_as_queueing_theory_says():
    limits = LengthLimits(9, generates=False)
    schedule = draw_schedule(Workload(prompt_tokens=1), limits, 50_000, 0.7 / 11, np.random.default_rng(0))
    waits_s = batch_ends(schedule, Batcher(1, (), 0, 1)) - schedule.at_s
    assert waits_s.mean() == pytest.approx(11 + 11 * 0.7 / (2 * 0.3), rel=0.03)


def test_the_fit_recovers_a_known_cost_from_noisy_steps():
    random = np.random.default_rng(0)
    decodes, prompt = (
        random.integers(1, 32, 2000),
        random.integers(0, 200, 2000) * random.integers(0, 2, 2000),
    )
    shapes = np.column_stack([decodes, prompt, decodes * random.integers(9, 900, 2000), prompt * 100])
    seconds = (0.02 + 0.001 * (decodes + prompt) + 5e-4 * decodes + 4e-6 * shapes[:, 2]) * random.normal(
        1, 0.1, 2000
    )
    cost = StepCost.fit(seconds, shapes)
    predicted = cost.tokens.table(99)[72] + 8 * cost.decode_s + 4000 * cost.decode_context_s
    assert predicted + 6400 * cost.chunk_attention_s == pytest.approx(0.02 + 0.072 + 0.004 + 0.016, rel=0.02)
    assert np.mean(cost.jitter) == pytest.approx(1, abs=0.02)
