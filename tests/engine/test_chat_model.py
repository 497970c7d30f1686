"""`chat` in the real server, through the stock client."""

import json
import random
import subprocess

import pytest

from control_plane.triton.configs import set_parameters
from control_plane.triton.metrics import model_metrics
from tests.support.clients import Stream, chat_inputs, eventually, generate, generate_together, greedy

PROMPT = "the bus waits at the stop"


@pytest.fixture(scope="module")
def address(triton, tiny_repository):
    config = tiny_repository.config("chat")
    set_parameters(config, step_token_budget=24, max_running_requests=8)
    triton.load("chat", config)
    return triton.grpc_address


def test_greedy_output_equals_transformers(address, reference):
    answer = generate(address, PROMPT, greedy(40))
    assert answer.ids == reference.greedy(PROMPT, 40)
    assert (answer.text, answer.finish_reason) == (reference.text(answer.ids), "length")


def silent_stream(address):
    """One that is safe to cancel. Triton 2.51 can crash if it is writing to the stream just then."""
    return Stream(address, chat_inputs([5], greedy(4000), stream=False))


def test_greedy_output_is_the_same_in_a_full_batch_with_chunked_prompts(address, reference):
    dice = random.Random(0)
    requests = [
        ([dice.randrange(2, 300) for _ in range(dice.randint(1, 150))], dice.randint(1, 30))
        for _ in range(16)
    ]
    # These keep slots busy until the rest are done, however fast the machine.
    holders = [silent_stream(address) for _ in range(5)]
    answers = generate_together(
        address, [(prompt, greedy(count)) for prompt, count in requests], return_steps=True
    )
    for holder in holders:
        holder.cancel()
    assert [answer.ids for answer in answers] == [reference.greedy(*request) for request in requests]
    steps = [step for answer in answers for step in answer.last.as_numpy("steps")]
    assert max(decodes + prompt_tokens for _, _, decodes, prompt_tokens, _, _ in steps) == 24
    assert any(decodes >= 5 and prompt_tokens for _, _, decodes, prompt_tokens, _, _ in steps)


def test_without_streaming_one_response_repeats_the_prompt_unless_told_not_to(address, reference):
    counts = {"return_num_input_tokens": True, "return_num_output_tokens": True}
    answer = generate(address, PROMPT, greedy(6), stream=False, **counts)
    assert answer.pieces == [PROMPT + reference.text(answer.ids)]
    assert answer.last.as_numpy("num_input_tokens").tolist() == [len(reference.tokenizer(PROMPT).input_ids)]
    assert answer.last.as_numpy("num_output_tokens").tolist() == [6]
    bare = generate(address, PROMPT, greedy(6), stream=False, exclude_input_in_output=True)
    assert bare.text == reference.text(answer.ids)


def test_a_seed_gives_the_same_text_in_any_batch(address):
    def sampling(seed):
        return {
            "max_tokens": 20,
            "temperature": 1.5,
            "top_p": 0.95,
            "top_k": 50,
            "seed": seed,
            "ignore_eos": True,
        }

    together = generate_together(address, [(PROMPT, sampling(seed)) for seed in range(6)])
    assert generate(address, PROMPT, sampling(3)).ids == together[3].ids
    assert len({tuple(answer.ids) for answer in together}) == 6


def test_a_stop_string_ends_the_answer_and_is_left_out(address):
    whole = generate(address, PROMPT, greedy(60))
    at = next(at for at in range(20, len(whole.text)) if whole.text[at : at + 5].isascii())
    stop = whole.text[at : at + 5]
    answer = generate(address, PROMPT, greedy(60, stop=[stop, "never seen"]))
    assert (answer.text, answer.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")


def test_the_end_of_sequence_token_stops_unless_ignored(address, reference):
    sampling = {"max_tokens": 4000, "temperature": 100, "seed": 1}
    answer = generate(address, PROMPT, sampling)
    assert answer.finish_reason == "stop"
    assert answer.ids.index(reference.tokenizer.eos_token_id) == len(answer.ids) - 1
    longer = generate(address, PROMPT, sampling | {"ignore_eos": True, "max_tokens": len(answer.ids) + 3})
    assert (longer.ids[:-3], longer.finish_reason) == (answer.ids, "length")


def test_eos_after_ends_an_answer_as_the_end_of_sequence_token_would(address, reference):
    answer = generate(address, PROMPT, greedy(40, eos_after=7))
    assert (answer.ids, answer.finish_reason) == (reference.greedy(PROMPT, 7), "stop")
    assert answer.text == reference.text(answer.ids[:-1])
    capped = generate(address, PROMPT, greedy(5, eos_after=7))
    assert (len(capped.ids), capped.finish_reason) == (5, "length")


def test_bad_requests_fail_alone_and_name_the_limit(address, reference):
    refusals = [
        ("", None, "empty"),
        (None, None, "text_input or input_ids"),
        (b"caf\xe9", None, "not valid UTF-8"),
        ("bus " * 5000, None, "holds 4096 tokens"),
        ("x" * 2_000_000, None, "holds 4096 tokens"),
        (PROMPT, {"max_tokens": 4096}, "holds 4096 tokens"),
        ([5, 10**6], None, "input_ids must be from 0 to"),
        (PROMPT, "{oops", "not valid JSON"),
        (PROMPT, "[" * 50_000, "not valid JSON"),
        (PROMPT, {"top_p": 2}, "at most 1"),
        (PROMPT, {"temprature": 1}, "did you mean 'temperature'"),
    ]
    good = (PROMPT, greedy(200))
    first, *refused, last = generate_together(address, [good, *(refusal[:2] for refusal in refusals), good])
    for answer, (_, _, words) in zip(refused, refusals, strict=True):
        assert words in answer.error
    assert first.ids == last.ids == reference.greedy(PROMPT, 200)


def test_cancelling_frees_the_slots(address, triton):
    def metric(name):
        return model_metrics(triton.metrics_url, "chat")[f"headway_llm_{name}"]

    eventually(lambda: metric("running_requests") == 0)
    tokens_before = metric("step_tokens_total")
    streams = [silent_stream(address) for _ in range(10)]
    eventually(lambda: metric("running_requests"))
    for stream in streams:
        stream.cancel()
    eventually(lambda: metric("step_tokens_total") > tokens_before and metric("kv_used_tokens") == 0)
    assert metric("step_tokens_total") - tokens_before < 8 * 4000
    assert metric("running_requests") == metric("waiting_requests") == 0


def test_curl_gets_an_answer(address, triton, reference):
    body = {"text_input": PROMPT, "parameters": {"stream": False, "temperature": 0, "max_tokens": 4}}
    url = f"{triton.http_address}/v2/models/chat/generate"
    reply = subprocess.run(["curl", "-sf", url, "-d", json.dumps(body)], capture_output=True, check=True)
    assert json.loads(reply.stdout)["text_output"] == PROMPT + reference.text(reference.greedy(PROMPT, 4))
