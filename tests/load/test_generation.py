import itertools
import json
from functools import partial

import numpy as np
import pytest
import uvloop
from tokenizers import Tokenizer, processors
from tritonclient.grpc import service_pb2

from control_plane.load.driver import Server, closed_loop
from control_plane.load.makers import GenerationMaker
from control_plane.load.openai_calls import CompletionMaker
from control_plane.load.schedule import LengthLimits, sample_schedule
from control_plane.load.texts import TextMaker
from control_plane.spec.workload import Workload, parse_workload
from tests.support.clients import eventually
from tests.support.gateway import serving

LIMITS = LengthLimits(4096, generates=True)
GROUPS = Workload(shared_prefix={"tokens": 64, "groups": 3})
IDS = [[0, 1, 2], [0, 1, 3, 4], [0, 5], [6, 1], [0, 1, 2], None]
TRACE = parse_workload(
    json.dumps([{"input_length": 16 * len(ids or [0]) - 3, "hash_ids": ids} for ids in IDS]).encode(),
    "t.json",
)


@pytest.fixture(scope="module")
def tokenizer_file(tiny_repository):
    return tiny_repository.weights_folder("chat") / "tokenizer.json"


@pytest.fixture(scope="module")
def gateway(tiny_repository, tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("load"), "--repository", tiny_repository.root, "--state=."
    ) as started:
        yield started


def sent(maker, schedule, seed=0):
    """Each request's prompt and other parameters."""
    message_at = maker.messages(schedule, np.random.default_rng(seed))
    for encoded in (message_at(index).encoded for index in range(len(schedule))):
        if isinstance(maker, CompletionMaker):
            yield json.loads(encoded)
        else:
            prompt, parameters = service_pb2.ModelInferRequest.FromString(encoded).raw_input_contents[:2]
            yield json.loads(parameters[4:]) | {"prompt": prompt[4:].decode()}


def common_start(one, other):
    return [
        each
        for each, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    ]


def shared_tokens(one, other):
    return sum(tokens for _, tokens in common_start(one, other))


@pytest.mark.parametrize("kind", [GenerationMaker, CompletionMaker])
@pytest.mark.parametrize("workload", [GROUPS, TRACE, Workload()])
@pytest.mark.parametrize("special_tokens", [0, 1])
def test_prompts_share_their_prefixes_and_no_more(tokenizer_file, tmp_path, kind, workload, special_tokens):
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    if special_tokens:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    maker = kind("chat", TextMaker(tmp_path / "tokenizer.json"), 4096)
    schedule = sample_schedule(workload, LIMITS, 12, 1, 0)
    prompts, others = (
        [tokenizer.encode(each["prompt"]).ids for each in sent(maker, schedule, seed)] for seed in (0, 1)
    )
    assert list(map(len, prompts)) == schedule.prompt_tokens.tolist()
    for one, other in itertools.combinations(range(12), 2):
        wanted = shared_tokens(schedule.prefix(one), schedule.prefix(other))
        assert len(common_start(prompts[one], prompts[other])) == max(wanted, special_tokens)
    assert max(len(common_start(*pair)) for pair in itertools.product(prompts, others)) < 8


@pytest.mark.parametrize("kind", [GenerationMaker, CompletionMaker])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0, "top_p": 0.5, "top_k": 3}])
def test_only_the_workloads_sampling_is_sent(kind, sampling):
    schedule = sample_schedule(Workload(sampling=sampling), LIMITS, 1, 1, 0)
    (request,) = sent(kind("chat", TextMaker(None), 4096), schedule)
    assert {key: request[key] for key in request.keys() & {"temperature", "top_p", "top_k"}} == sampling
    assert request["max_tokens"] == schedule.output_tokens[0] and "eos_after" not in request


def test_a_hidden_length_is_not_in_max_tokens():
    maker = GenerationMaker("chat", TextMaker(None), 4096, hides_lengths=True)
    requests = sent(maker, schedule := sample_schedule(Workload(), LIMITS, 20, 1, 0))
    lengths = [(each["max_tokens"], each["eos_after"]) for each in requests]
    assert lengths == [(152, tokens) for tokens in schedule.output_tokens]


@pytest.mark.parametrize(("seed", "workload"), [(0, GROUPS), (1, TRACE), (2, Workload())])
@pytest.mark.parametrize("at_url", [False, True])
def test_the_engine_reuses_just_the_shared_blocks_and_answers_at_length(
    gateway, tokenizer_file, seed, workload, at_url
):
    texts, schedule = TextMaker(tokenizer_file), sample_schedule(workload, LIMITS, 12, 1, 0)
    maker, address = GenerationMaker("chat", texts, 4096, hides_lengths=True), gateway.grpc_address
    if at_url:
        maker, address = CompletionMaker("chat", texts, 4096), f"http://{gateway.http_address}/v1"
    reusable = [
        max((shared_tokens(schedule.prefix(index), schedule.prefix(n)) for n in range(index)), default=0)
        for index in range(12)
    ]
    cached_tokens = partial(gateway.metric, "headway_llm_cached_tokens_total")
    # The second trial finds nothing of the first.
    for trial in range(2):
        wanted = cached_tokens() + sum(tokens // 16 * 16 for tokens in reusable)
        calls = maker.calls(schedule, np.random.default_rng([seed, at_url, trial]))
        run = uvloop.run(closed_loop(Server(address), calls, 1, send_s=300, limit_s=300))
        assert [each.tokens for each in run.outcomes if each.finished] == schedule.output_tokens.tolist()
        eventually(lambda wanted=wanted: cached_tokens() >= wanted)
        assert cached_tokens() == wanted
