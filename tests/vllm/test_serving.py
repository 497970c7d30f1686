"""A real vLLM with a real checkpoint, behind the gateway."""

import json
import os
import shlex
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from control_plane.triton.metrics import samples
from tests.support.batches import ended, lines_of, results, start
from tests.support.clients import eventually
from tests.support.commands import headway
from tests.support.gateway import serving
from tests.support.vllm import CONTEXT_TOKENS, WITH_HEADWAY, vllm_command, vllm_server, vllm_variables

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(3600)]
ASK = {"model": "small", "messages": [{"role": "user", "content": "Weather in Oslo?"}], "temperature": 0}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
PROMPTS = [f"{'The bus waits at the stop. ' * repeats}Then it" for repeats in (1, 40, 3, 70, 10, 2)]


@pytest.fixture(scope="module")
def vllm():
    tools = ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    # With no prefix cache, a second request is computed just as the first was.
    flags = *WITH_HEADWAY, *tools, "--max-num-seqs=4", "--no-enable-prefix-caching"
    # vLLM then holds a named call to its schema alone. This checkpoint does not know Hermes's tags.
    with vllm_server(*flags, VLLM_ENFORCE_STRICT_TOOL_CALLING="0") as server:
        yield server


@pytest.fixture(scope="module")
def gateway(vllm, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("gateway"), "--url", vllm.url) as started:
        yield started


def running(vllm):
    return sum(
        one.value for one in samples(vllm.request("/metrics").body.decode(), "vllm:num_requests_running")
    )


def test_the_sdk_gets_the_same_tool_call_json_and_logprobs(vllm, gateway):
    def answers(client):
        create = client.chat.completions.create
        named = {"type": "function", "function": {"name": "weather"}}
        call = create(**ASK, tools=[TOOL], tool_choice=named, max_tokens=40).choices[0].message.tool_calls[0]
        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
        written = create(**ASK, response_format=schema, max_tokens=40)
        stream = create(**ASK, logprobs=True, top_logprobs=3, max_tokens=6, stream=True)
        logprobs = [token for chunk in stream if (own := chunk.choices[0].logprobs) for token in own.content]
        response = client.responses.create(model="small", input="Hi", temperature=0, max_output_tokens=8)
        events = client.responses.create(
            model="small", input="Hi", temperature=0, max_output_tokens=8, stream=True
        )
        return (
            call.function,
            written.choices,
            written.usage,
            logprobs,
            response.output_text,
            [e.type for e in events],
        )

    direct = answers(vllm.openai)
    assert answers(gateway.openai()) == direct
    assert direct[0].name == "weather" and json.loads(direct[0].arguments).keys() == {"city"}
    assert json.loads(direct[1][0].message.content).keys() == {"city"}
    assert len(direct[3]) == 6 and direct[4]


@pytest.mark.parametrize("wrong", [{"temperature": -1}, {"max_tokens": CONTEXT_TOKENS + 1}, {"messages": 5}])
def test_its_errors_keep_their_status_and_body(vllm, gateway, wrong):
    direct, relayed = (one.request("/v1/chat/completions", ASK | wrong) for one in (vllm, gateway))
    assert (relayed.status, relayed.json()["error"]["type"]) == (400, direct.json()["error"]["type"])
    assert "messages" in wrong or relayed.json() == direct.json()


def test_the_gateway_finds_the_scheduler_the_context_and_the_metrics(vllm, gateway):
    assert gateway.metric("headway_in_flight_limit_rows", model="small") == 6
    assert gateway.request("/v1/models/small").json()["max_model_len"] == CONTEXT_TOKENS
    assert "Headway's scheduler orders" in vllm.output().decode()


def test_greedy_answers_are_those_of_vllms_own_scheduling(vllm, gateway):
    """Straight to vLLM there are no hints. Through the gateway, prompts are cut, paused and evicted."""

    def text(client, index):
        options = {"prompt": PROMPTS[index], "max_tokens": 24, "temperature": 0}
        headers = {"x-headway-sla": ("patient", "analytics")[index % 2]}
        return client.completions.create(model="small", **options, extra_headers=headers).choices[0].text

    alone = [text(vllm.openai, index) for index in range(len(PROMPTS))]
    with ThreadPoolExecutor(12) as pool:
        together = list(
            pool.map(lambda index: text(gateway.openai(), index % 6), [1, 3, 5] * 2 + [0, 2, 4] * 2)
        )
    assert together == [alone[index] for index in [1, 3, 5] * 2 + [0, 2, 4] * 2]


@pytest.mark.parametrize("streams", [True, False])
def test_a_client_that_leaves_stops_its_work(vllm, gateway, streams):
    def generated():
        return sum(
            one.value
            for one in samples(vllm.request("/metrics").body.decode(), "vllm:generation_tokens_total")
        )

    before = generated()
    body = ASK | {"max_tokens": 2000, "ignore_eos": True, "stream": streams}
    with gateway.begin("/v1/chat/completions", body):
        eventually(lambda: running(vllm))
    eventually(lambda: not running(vllm), 600)
    assert generated() - before < 2000


def test_a_batch_gets_the_answers_of_direct_calls(vllm, gateway):
    client, url = gateway.openai(), "/v1/completions"
    bodies = [
        {"model": "small", "prompt": prompt, "max_tokens": 6, "temperature": 0} for prompt in PROMPTS[::2]
    ]
    output, _ = results(client, ended(client, start(client, lines_of(bodies, url), url)))
    for at, body in enumerate(bodies):
        assert output[at]["response"]["body"]["choices"] == vllm.request(url, body).json()["choices"]


def test_the_stock_scheduler_takes_every_class_and_a_dead_engine_is_an_outage(tmp_path):
    with vllm_server() as vllm, serving(tmp_path, "--url", vllm.url) as gateway:
        assert gateway.request("/v1/chat/completions", ASK | {"max_tokens": 1}, sla="analytics").status == 200
        family = vllm.program().children(recursive=True)
        next(one for one in family if "EngineCore" in " ".join(one.cmdline())).kill()
        with pytest.raises(openai.APIStatusError) as raised:
            gateway.openai().chat.completions.create(**ASK, max_tokens=1)
        assert raised.value.status_code == 503
        eventually(lambda: gateway.request("/health").status == 503)


def test_a_tune_starts_it_and_gives_its_flags(tmp_path):
    (tmp_path / "slow.yaml").write_text("ttft: 20s\ntpot: 2s\nattainment: 90%\n")
    (tmp_path / "short.yaml").write_text("prompt_tokens: 8\noutput_tokens: 4\n")
    command = shlex.join([*vllm_command(), "--port", "{port}"])
    options = ["--launch", command, "--model=small", "--sla=slow.yaml", "--workload=short.yaml", "--json"]
    done = headway(
        "tune", *options, "--budget=4 trials of 10s", cwd=tmp_path, env=os.environ | vllm_variables()
    )
    assert done.returncode == 0, done.stderr
    (result,) = json.loads(done.stdout)["models"]
    assert result["goodput_rps"] > 0 and result["server"]["starts"] <= 3
    assert "not tried" not in done.stderr and "given up" not in done.stderr
    for flag, value in result["settings"].items():
        assert flag == "max_in_flight" or f"{flag} {value}" in result["server"]["command"]
