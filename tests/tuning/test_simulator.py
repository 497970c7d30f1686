import numpy as np
import pytest

from control_plane.load.schedule import LengthLimits, Schedule, draw_schedule
from control_plane.scheduling.policies import POLICIES
from control_plane.scheduling.scheduler import StepScheduler
from control_plane.scheduling.steps import StepLimits
from control_plane.spec.workload import Workload
from control_plane.tuning.simulation.batches import Batcher, simulate_batches, turns_by_priority
from control_plane.tuning.simulation.costs import BatchCost, Curve, StepCost
from control_plane.tuning.simulation.steps import simulate_steps

TEN_PLUS_ONE_EACH = Curve((0, 100), (10, 110))


def schedule_of(at_s, prompts=1, outputs=0):
    ones = np.ones(len(at_s), np.int64)
    return Schedule(1, np.array(at_s, float), ones * prompts, ones * outputs, 0 * ones)


def batch_ends(schedule, batcher):
    return simulate_batches(schedule.at_s, schedule.prompt_tokens, batcher, BatchCost(TEN_PLUS_ONE_EACH, 1))[
        1
    ]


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


def test_a_request_of_another_shape_closes_a_batch():
    schedule = schedule_of([0, 1, 2, 3, 4], [1, 1, 1, 2, 1])
    assert batch_ends(schedule, Batcher(8, (), 0, 1, sizes_mix=False)).tolist() == [11, 23, 23, 35, 46]


def test_an_urgent_request_takes_the_first_turn_after_it_arrives():
    at_s, priorities = np.array([0.0, 1, 2, 15]), np.array([2, 2, 2, 1])
    assert turns_by_priority(at_s, priorities, np.array([0.0, 10, 20, 30])).tolist() == [0, 1, 3, 2]


def test_an_unbatched_model_waits_as_queueing_theory_says():
    limits = LengthLimits(9, generates=False)
    schedule = draw_schedule(Workload(prompt_tokens=1), limits, 100_000, 0.7 / 11, np.random.default_rng(0))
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
