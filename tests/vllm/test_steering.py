"""vLLM's own scheduler class under Headway's policy, in simulated time."""

import random

import pytest

from control_plane.model_contract.hints import SchedulingHints
from control_plane.model_contract.vllm import SCHEDULER_CLASS
from control_plane.scheduling.steps.timer import urgency_of
from tests.support.vllm import stepper

pytestmark = [pytest.mark.vllm, pytest.mark.parametrize("overlaps", [False, True])]
CHAT = {"priority": 0, "hints": SchedulingHints(urgency_of(1, 0.5, 0.1, 0.99, float("inf"))).parameters()}
BULK = {"priority": 2, "hints": SchedulingHints(urgency_of(3, 10, 2, None, 0.5)).parameters()}
# 10 ms a step, and a millisecond a token.
COST = {"by_tokens": [0.01 + n / 1000 for n in range(2049)], "decode_s": 0, "context_s": 0, "attention_s": 0}


@pytest.fixture(scope="module")
def run():
    with stepper() as run_job:
        usual = {
            "sequences": 16,
            "step_tokens": 2048,
            "kv_tokens": 100_000,
            "policy": "fcfs",
            "max_steps": 50_000,
        }
        yield lambda **job: run_job(**usual | {"cost": COST, "scheduler_cls": SCHEDULER_CLASS} | job)


def drawn(seed, count, rate_rps, classes):
    draw, at, requests = random.Random(seed), 0.0, []
    for _ in range(count):
        at += draw.expovariate(rate_rps)
        requests.append([at, draw.choice([5, 60, 900]), draw.choice([1, 20, 200]), draw.randrange(classes)])
    return requests


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_without_hints_every_token_comes_when_it_would_have(run, overlaps, policy):
    classes = [{"priority": 0}, {"priority": 1}, {"priority": 0, "hints": {"headway_priority": "high"}}]
    job = {"requests": drawn(0, 60, 5, 3), "classes": classes, "kv_tokens": 4200, "policy": policy}
    assert run(**job, overlaps=overlaps) == run(**job, overlaps=overlaps, scheduler_cls=None)


@pytest.mark.parametrize("seed", range(4))
def test_every_request_ends_whole_when_slots_and_kv_are_short(run, overlaps, seed):
    requests, classes = drawn(seed, 120, 6, 3), [CHAT, BULK, {"priority": 0}]
    policy, sequences = ("fcfs", "priority")[seed % 2], (4, 32)[seed // 2]
    done = run(
        requests=requests,
        classes=classes,
        kv_tokens=2400,
        overlaps=overlaps,
        policy=policy,
        sequences=sequences,
    )
    assert done["tokens"] == [output_tokens for _, _, output_tokens, _ in requests]
    assert done["evictions"]


def test_chat_keeps_its_targets_among_long_prompts_that_fill_every_slot(run, overlaps):
    chats = [[10 + index, 50, 20, 0] for index in range(30)]
    job = {"requests": [[0, 1500, 100, 1]] * 40 + chats, "classes": [CHAT, BULK], "overlaps": overlaps}

    def misses(done):
        times = zip(chats, done["first_at"][40:], done["last_at"][40:], strict=True)
        return sum(first - at > 0.5 or (last - first) / 19 > 0.1 for (at, *_), first, last in times)

    ours, stock = run(**job), run(**job, scheduler_cls=None, policy="priority")
    assert (misses(ours), misses(stock) > 15) == (0, True)
    assert max(ours["last_at"]) < 1.25 * max(stock["last_at"])
