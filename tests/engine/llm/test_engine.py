"""The engine in this process, where a test can take one step at a time."""

import math
import random

import pytest

from control_plane.engine.llm.engine import LlmEngine
from control_plane.engine.runtimes import memory
from control_plane.errors import BadInput, Overloaded
from control_plane.model_contract.hints import SchedulingHints
from control_plane.model_contract.sampling import Sampling
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.step import Urgency

KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4


class Recorder:
    steps = None

    def __init__(self):
        self.outputs, self.endings, self.gone = [], [], False

    def is_cancelled(self):
        return self.gone

    def output(self, output):
        self.outputs.append(output.token)
        if output.finish_reason:
            self.endings.append(output.finish_reason)

    def fail(self, error):
        self.endings.append(error)

    def cancelled(self):
        self.endings.append("cancelled")


@pytest.fixture(params=["native", "onnx"])
def open_engine(tiny_repository, request):
    return lambda **parameters: LlmEngine(
        tiny_repository.weights_folder("chat"),
        {"runtime": request.param} | {key: str(value) for key, value in parameters.items()},
    )


def drain(engine):
    while not engine.idle:
        engine.step()


def submit(engine, prompt, count, priority=1, tenant="", target_s=math.inf):
    recorder = Recorder()
    engine.submit(
        prompt,
        Sampling(count, temperature=0, ignore_eos=True),
        SchedulingHints(Urgency(priority, target_s, target_s), tenant),
        recorder,
    )
    return recorder


def test_a_cancelled_request_gives_up_its_slot_in_the_next_step(open_engine, reference):
    engine = open_engine(max_running_requests=1)
    first, abandoned, second = (
        submit(engine, [5, 6], 99),
        submit(engine, [9], 99),
        submit(engine, [7, 8], 2),
    )
    engine.step()
    first.gone = abandoned.gone = True
    engine.step()
    assert (first.endings, abandoned.endings, len(second.outputs)) == (["cancelled"], ["cancelled"], 1)
    engine.step()
    assert second.outputs == reference.greedy([7, 8], 2)
    assert engine.idle and engine.scheduler.ledger.used_tokens == 0


def test_requests_wait_for_a_small_cache_and_none_fails(open_engine, reference):
    engine = open_engine(kv_cache_size=f"{50 * KV_BYTES_PER_TOKEN}B")
    prompts = [list(range(start, start + 12)) for start in range(10, 20)]
    recorders = [submit(engine, prompt, 8) for prompt in prompts]
    peak_running = 0
    while not engine.idle:
        engine.step()
        peak_running = max(peak_running, len(engine.scheduler.running))
    assert peak_running == 2
    assert [recorder.outputs for recorder in recorders] == [reference.greedy(prompt, 8) for prompt in prompts]
    with pytest.raises(BadInput, match=r"kv_cache_size\) holds 50 tokens"):
        submit(engine, prompts[0], 39)


def test_a_request_may_fill_the_whole_context(open_engine, reference):
    engine = open_engine(max_context_tokens=64)
    recorder = submit(engine, list(range(2, 62)), None)
    drain(engine)
    assert (recorder.outputs, recorder.endings) == (reference.greedy(list(range(2, 62)), 4), ["length"])


@pytest.mark.parametrize("size", ["auto", "100GB"])
def test_the_cache_leaves_a_fifth_of_the_available_memory(open_engine, monkeypatch, size):
    monkeypatch.setattr(memory, "available_memory_bytes", lambda: 10_000_000)
    kv_tokens = open_engine(kv_cache_size=size).scheduler.limits.kv_tokens
    assert 5_000_000 < kv_tokens * KV_BYTES_PER_TOKEN <= 8_000_000


def test_the_default_cache_is_what_the_running_cap_needs(open_engine):
    assert open_engine(max_running_requests=3, max_context_tokens=100).scheduler.limits.kv_tokens == 300


def test_the_queue_is_bounded(open_engine):
    engine = open_engine(max_waiting_requests=1)
    submit(engine, [5], 1)
    with pytest.raises(Overloaded, match=r"max_waiting_requests\) \[queue_full\]$"):
        submit(engine, [5], 1)


def test_one_listeners_failure_spares_its_batch_mate(open_engine):
    engine = open_engine()
    broken, sound = submit(engine, [5], 3), submit(engine, [6], 3)
    broken.outputs = None
    drain(engine)
    assert [type(ending) for ending in broken.endings] == [AttributeError]
    assert sound.endings == ["length"]


@pytest.mark.parametrize(("kv_cache_size", "evictions"), [("1000 tokens", 0), ("42 tokens", 1)])
def test_preempted_work_resumes_with_the_same_output(open_engine, reference, kv_cache_size, evictions):
    engine = open_engine(max_running_requests=1, step_token_budget=8, kv_cache_size=kv_cache_size)
    prompt = list(range(10, 22))
    bulk = submit(engine, prompt, 30, priority=3)
    while len(bulk.outputs) < 15:
        engine.step()
    urgent = submit(engine, [7, 8, 9], 10)
    for _ in range(10):
        engine.step()
    assert (urgent.outputs, len(bulk.outputs)) == (reference.greedy([7, 8, 9], 10), 15)
    drain(engine)
    assert (bulk.outputs, engine.stats.totals["evictions_total"]) == (reference.greedy(prompt, 30), evictions)


@pytest.mark.parametrize("policy", POLICIES)
def test_greedy_output_is_the_same_under_every_policy_eviction_and_cache_hit(open_engine, reference, policy):
    engine = open_engine(policy=policy, step_token_budget=24, kv_cache_size="220 tokens")
    dice, system = random.Random(0), list(range(100, 135))
    prompts = [system + [dice.randrange(2, 300) for _ in range(dice.randint(1, 20))] for _ in range(6)]
    # Without a target, `wait` would hold each step for a quarter of a second.
    targets = {"target_s": 0.02} if policy == "wait" else {}
    first = submit(engine, prompts[0], 70, **targets)
    drain(engine)
    recorders = [
        first,
        *(submit(engine, prompt, 70, dice.randint(1, 2), **targets) for prompt in prompts[1:]),
    ]
    while not engine.idle:
        engine.step()
        assert engine.scheduler.ledger.used_tokens + engine.prefixes.used_tokens <= 220
    assert [recorder.outputs for recorder in recorders] == [
        reference.greedy(prompt, 70) for prompt in prompts
    ]
    assert engine.stats.totals["cached_tokens_total"] and (
        engine.stats.totals["evictions_total"] or POLICIES[policy].reserves_answers
    )
    assert engine.scheduler.ledger.used_tokens == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_a_request_may_take_the_whole_cache(open_engine, reference, policy):
    engine = open_engine(policy=policy, kv_cache_size="24 tokens")
    recorder = submit(engine, prompt := list(range(5, 25)), 4, target_s=0.02)
    drain(engine)
    assert recorder.outputs == reference.greedy(prompt, 4)


def test_a_prefix_is_reused_by_its_own_tenant_until_it_is_the_least_recently_used(open_engine, reference):
    engine = open_engine(prefix_cache_size="96 tokens")

    def cached(prompt, tenant="a", count=1):
        recorder, before = (
            submit(engine, prompt, count, tenant=tenant),
            engine.stats.totals["step_tokens_total"],
        )
        drain(engine)
        assert recorder.outputs == reference.greedy(prompt, count)
        assert (
            engine.stats.totals["step_tokens_total"] - before
            == len(prompt) - recorder.cached_tokens + count - 1
        )
        return recorder.cached_tokens

    one, two, three = (list(range(start, start + 33)) for start in (10, 100, 200))
    assert (cached(one), cached(one), cached(one[:32]), cached(one, "b")) == (0, 32, 16, 0)
    assert (cached(two), cached(one), cached(three)) == (0, 32, 0)
    assert (cached(one), cached(two), cached(one, "b")) == (32, 32, 0)
    cached(one, count=20)
    assert cached([*one, *reference.greedy(one, 20), 7]) == 48


def test_choices_of_one_prompt_compute_it_once_even_if_the_first_is_cancelled(open_engine, reference):
    engine, prompt = open_engine(), list(range(2, 70))
    choices = [submit(engine, prompt, 5) for _ in range(4)]
    drain(engine)
    assert [choice.outputs for choice in choices] == [reference.greedy(prompt, 5)] * 4
    assert engine.stats.totals["step_tokens_total"] == 64 + 4 * (4 + 4)
    first, second = (submit(engine, prompt[::-1], 5) for _ in range(2))
    first.gone = True
    drain(engine)
    assert (first.endings, second.outputs) == (["cancelled"], reference.greedy(prompt[::-1], 5))


def test_an_abort_reaches_the_choices_that_are_held(open_engine):
    engine, error = open_engine(), RuntimeError()
    choices = [submit(engine, list(range(2, 70)), 5) for _ in range(3)]
    engine.abort(error)
    assert [choice.endings for choice in choices] == [[error]] * 3 and engine.idle


def test_choices_and_the_prefix_cache_hold_one_copy_of_a_prompts_pages(tiny_repository):
    engine = LlmEngine(tiny_repository.weights_folder("chat"), {"runtime": "native"})
    for _ in range(4):
        submit(engine, list(range(2, 70)), 5)
    for _ in range(3):
        engine.step()
    assert engine._runtime.pool.used_pages == 4 + 4
    drain(engine)
    assert engine._runtime.pool.used_pages == 4


def test_the_prefix_cache_can_be_turned_off(open_engine):
    engine = open_engine(prefix_cache_size="off")
    for _ in range(2):
        submit(engine, list(range(2, 60)), 2)
        drain(engine)
    assert engine.stats.totals["cached_tokens_total"] == engine.prefixes.used_tokens == 0
