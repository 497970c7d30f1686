"""The engine in this process, where a test can take one step at a time."""

import ctypes
import math
import random

import psutil
import pytest

from control_plane.engine.llm import engine as engine_module
from control_plane.engine.llm.engine import LlmEngine
from control_plane.engine.runtimes.kv_pool import KvPool
from control_plane.errors import BadInput, Overloaded
from control_plane.model_contract.hints import SchedulingHints
from control_plane.model_contract.manifest import DecoderShape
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


@pytest.fixture
def open_decoder(tiny_repository):
    return lambda **parameters: LlmEngine(
        tiny_repository.weights_folder("chat"), {key: str(value) for key, value in parameters.items()}
    )


def submit(decoder, prompt, count, priority=1, tenant="", target_s=math.inf):
    recorder = Recorder()
    decoder.submit(
        prompt,
        Sampling(count, temperature=0, ignore_eos=True),
        SchedulingHints(Urgency(priority, target_s, target_s), tenant),
        recorder,
    )
    return recorder


def test_a_cancelled_request_gives_up_its_slot_in_the_next_step(open_decoder, reference):
    decoder = open_decoder(max_running_requests=1)
    first, abandoned, second = (
        submit(decoder, [5, 6], 99),
        submit(decoder, [9], 99),
        submit(decoder, [7, 8], 2),
    )
    decoder.step()
    first.gone = abandoned.gone = True
    decoder.step()
    assert (first.endings, abandoned.endings, len(second.outputs)) == (["cancelled"], ["cancelled"], 1)
    decoder.step()
    assert second.outputs == reference.greedy([7, 8], 2)
    assert decoder.idle and decoder.scheduler.ledger.used_tokens == 0


def test_requests_wait_for_a_small_cache_and_none_fails(open_decoder, reference):
    decoder = open_decoder(kv_cache_size=f"{50 * KV_BYTES_PER_TOKEN}B")
    prompts = [list(range(start, start + 12)) for start in range(10, 20)]
    recorders = [submit(decoder, prompt, 8) for prompt in prompts]
    most_running = 0
    while not decoder.idle:
        decoder.step()
        most_running = max(most_running, len(decoder.scheduler.running))
    assert most_running == 2
    assert [each.outputs for each in recorders] == [reference.greedy(prompt, 8) for prompt in prompts]
    with pytest.raises(BadInput, match=r"kv_cache_size\) holds 50 tokens"):
        submit(decoder, prompts[0], 39)


def test_a_request_may_fill_the_whole_context(open_decoder, reference):
    decoder = open_decoder(max_context_tokens=64)
    recorder = submit(decoder, list(range(2, 62)), None)
    while not decoder.idle:
        decoder.step()
    assert (recorder.outputs, recorder.endings) == (reference.greedy(list(range(2, 62)), 4), ["length"])


@pytest.mark.parametrize("size", ["auto", "100GB"])
def test_the_cache_leaves_a_fifth_of_the_available_memory(open_decoder, monkeypatch, size):
    monkeypatch.setattr(engine_module, "available_memory_bytes", lambda: 10_000_000)
    kv_tokens = open_decoder(kv_cache_size=size).scheduler.limits.kv_tokens
    assert 5_000_000 < kv_tokens * KV_BYTES_PER_TOKEN <= 8_000_000


def test_the_default_cache_is_what_the_running_cap_needs(open_decoder):
    assert open_decoder(max_running_requests=3, max_context_tokens=100).scheduler.limits.kv_tokens == 300


def test_the_queue_is_bounded(open_decoder):
    decoder = open_decoder(max_waiting_requests=1)
    submit(decoder, [5], 1)
    with pytest.raises(Overloaded, match="max_waiting_requests"):
        submit(decoder, [5], 1)


def test_one_listeners_failure_spares_its_batch_mate(open_decoder):
    decoder = open_decoder()
    broken, sound = submit(decoder, [5], 3), submit(decoder, [6], 3)
    broken.outputs = None
    while not decoder.idle:
        decoder.step()
    assert [type(ending) for ending in broken.endings] == [AttributeError]
    assert sound.endings == ["length"]


def test_pool_memory_is_committed_as_touched_and_returned():
    def resident_mb():
        return psutil.Process().memory_info().rss / 1e6

    before = resident_mb()
    pool = KvPool(DecoderShape(4, 8, 128, 10, 1, []), slots=64, context_tokens=4096)  # 8.6 GB in all
    slot = pool.take()
    assert resident_mb() - before < 20
    for address in pool.addresses(slot):
        ctypes.memset(address, 1, 8 * 4096 * 128 * 4)
    assert resident_mb() - before > 120
    pool.give_back(slot)
    assert resident_mb() - before < 20


@pytest.mark.parametrize(("kv_cache_size", "evictions"), [("1000 tokens", 0), ("42 tokens", 1)])
def test_preempted_work_resumes_with_the_same_output(open_decoder, reference, kv_cache_size, evictions):
    decoder = open_decoder(max_running_requests=1, step_token_budget=8, kv_cache_size=kv_cache_size)
    prompt = list(range(10, 22))
    bulk = submit(decoder, prompt, 30, priority=3)
    while len(bulk.outputs) < 15:
        decoder.step()
    urgent = submit(decoder, [7, 8, 9], 10)
    for _ in range(10):
        decoder.step()
    assert (urgent.outputs, len(bulk.outputs)) == (reference.greedy([7, 8, 9], 10), 15)
    while not decoder.idle:
        decoder.step()
    assert (bulk.outputs, decoder.evictions) == (reference.greedy(prompt, 30), evictions)


def drain(decoder):
    while not decoder.idle:
        decoder.step()


@pytest.mark.parametrize("policy", POLICIES)
def test_greedy_output_is_the_same_under_every_policy_eviction_and_cache_hit(open_decoder, reference, policy):
    decoder = open_decoder(policy=policy, step_token_budget=24, kv_cache_size="220 tokens")
    dice, system = random.Random(0), list(range(100, 135))
    prompts = [system + [dice.randrange(2, 300) for _ in range(dice.randint(1, 20))] for _ in range(6)]
    # Without a target, `wait` would hold each step for a quarter of a second.
    targets = {"target_s": 0.02} if policy == "wait" else {}
    first = submit(decoder, prompts[0], 70, **targets)
    drain(decoder)
    recorders = [
        first,
        *(submit(decoder, prompt, 70, dice.randint(1, 2), **targets) for prompt in prompts[1:]),
    ]
    while not decoder.idle:
        decoder.step()
        assert decoder.scheduler.ledger.used_tokens + decoder.prefixes.used_tokens <= 220
    assert [each.outputs for each in recorders] == [reference.greedy(prompt, 70) for prompt in prompts]
    assert decoder.cached_tokens and (decoder.evictions or POLICIES[policy].reserves_answers)
    assert decoder.scheduler.ledger.used_tokens == 0


@pytest.mark.parametrize("policy", POLICIES)
def test_a_request_may_take_the_whole_cache(open_decoder, reference, policy):
    decoder = open_decoder(policy=policy, kv_cache_size="24 tokens")
    recorder = submit(decoder, prompt := list(range(5, 25)), 4, target_s=0.02)
    drain(decoder)
    assert recorder.outputs == reference.greedy(prompt, 4)


def test_a_prefix_is_reused_by_its_own_tenant_until_it_is_the_least_recently_used(open_decoder, reference):
    decoder = open_decoder(prefix_cache_size="96 tokens")

    def cached(prompt, tenant="a", count=1):
        recorder, before = submit(decoder, prompt, count, tenant=tenant), decoder.tokens_run
        drain(decoder)
        assert recorder.outputs == reference.greedy(prompt, count)
        assert decoder.tokens_run - before == len(prompt) - recorder.cached_tokens + count - 1
        return recorder.cached_tokens

    one, two, three = (list(range(start, start + 33)) for start in (10, 100, 200))
    assert (cached(one), cached(one), cached(one[:32]), cached(one, "b")) == (0, 32, 16, 0)
    assert (cached(two), cached(one), cached(three)) == (0, 32, 0)
    assert (cached(one), cached(two), cached(one, "b")) == (32, 32, 0)
    cached(one, count=20)
    assert cached([*one, *reference.greedy(one, 20), 7]) == 48


def test_the_prefix_cache_can_be_turned_off(open_decoder):
    decoder = open_decoder(prefix_cache_size="off")
    for _ in range(2):
        submit(decoder, list(range(2, 60)), 2)
        drain(decoder)
    assert decoder.cached_tokens == decoder.prefixes.used_tokens == 0
