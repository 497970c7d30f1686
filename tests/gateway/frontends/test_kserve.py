"""Stock Triton clients, with the gateway where Triton stood."""

import json
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.utils import InferenceServerException, shared_memory

from tests.support.clients import generate, greedy, tensor
from tests.support.gateway import fetch, serving

ARRAYS = {
    "BOOL": np.array([[True, False]] * 2),
    "UINT8": np.array([[0, 255]] * 2, np.uint8),
    "INT32": np.array([[-(2**31), 7]] * 2, np.int32),
    "UINT64": np.array([[2**64 - 1, 0]] * 2, np.uint64),
    "FP16": np.array([[0.5, -2]] * 2, np.float16),
    "FP32": np.array([[0.1, 3e38]] * 2, np.float32),
    "STRING": np.array([["語".encode(), b""]] * 2, object),
}


def seconds(value, protocol=grpcclient):
    return [tensor("seconds", np.array([[value]], np.float32), protocol)]


@pytest.mark.parametrize("way", ["grpc", "binary", "json", "gzip"])
def test_every_type_of_tensor_passes_through(gateway, way):
    protocol, client = (grpcclient, gateway.grpc()) if way == "grpc" else (httpclient, gateway.http())
    inputs = [tensor(name, array, protocol) for name, array in ARRAYS.items()]
    options = {"request_compression_algorithm": "gzip"} if way == "gzip" else {}
    if way == "json":
        for each in inputs:
            each.set_data_from_numpy(ARRAYS[each.name()], binary_data=False)
        options["outputs"] = [
            httpclient.InferRequestedOutput(f"{name}_out", binary_data=False) for name in ARRAYS
        ]
    result = client.infer("echo", inputs, request_id="r1", model_version="1", **options)
    for name, array in ARRAYS.items():
        expected = [["語", ""]] * 2 if (way, name) == ("json", "STRING") else array.tolist()
        assert result.as_numpy(f"{name}_out").tolist() == expected
    assert (result.get_response().id if way == "grpc" else result.get_response()["id"]) == "r1"


def test_a_tensor_past_grpcs_default_limit_and_an_ensemble(gateway):
    large = np.arange(3_000_000, dtype=np.float32)[None]
    assert np.array_equal(gateway.grpc().infer("echo", [tensor("FP32", large)]).as_numpy("FP32_out"), large)
    assert gateway.grpc().infer("chain", [tensor("in", np.zeros((1, 2), np.float32))]).as_numpy(
        "out"
    ).shape == (1, 2)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v2", None),
        ("/v2/models/chat", None),
        ("/v2/models/embed/versions/1/config", None),
        ("/v2/models/chat/config", None),
        ("/v2/models/stateful/config", None),
        ("/v2/models/chain", None),
        ("/v2/logging", None),
        ("/v2/systemsharedmemory/status", None),
        ("/v2/repository/index", {}),
        (
            "/v2/models/echo/infer",
            {"inputs": [{"name": "INT32", "datatype": "INT32", "shape": [1, 2], "data": [[1, 2]]}]},
        ),
        ("/v2/models/echo/generate", {"INT32": [1, 2], "STRING": "x"}),
        (
            "/v2/models/chat/generate",
            {"text_input": "the bus", "parameters": {"stream": False, "temperature": 0}},
        ),
    ],
)
def test_http_answers_are_tritons_own(gateway, backend, path, body):
    assert gateway.request(path, body).json() == fetch(f"http://{backend.http_address}{path}", body).json()


def test_health_statistics_and_metrics(gateway):
    for client in (gateway.grpc(), gateway.http()):
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("chat")
    gateway.grpc().infer("sleeper", seconds(0))
    gateway.grpc().infer("sleeper", seconds(0))
    assert gateway.http().get_inference_statistics("sleeper")["model_stats"][0]["inference_stats"]["success"][
        "count"
    ]
    with grpc.insecure_channel(gateway.grpc_address) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 1
    page = fetch(f"http://127.0.0.1:{gateway.ports.metrics}/metrics").body
    assert b"nv_inference_request_success" in page and b"headway_requests_total" in page
    assert gateway.metric("headway_batches_total", model="sleeper", size="1") >= 1


def test_generation_streams_over_grpc_and_server_sent_events(gateway, reference):
    expected = reference.greedy("the bus", 12)
    assert generate(gateway.grpc_address, "the bus", greedy(12)).ids == expected
    whole = generate(gateway.grpc_address, "the bus", greedy(12), stream=False)
    assert whole.ids == expected and whole.last.as_numpy("num_output_tokens") is None
    body = {"text_input": "the bus", "stream": True, "parameters": greedy(12, stop=["never"])}
    events = gateway.request("/v2/models/chat/generate_stream", body).body.decode().split("\n\n")[:-1]
    assert "".join(json.loads(event[5:])["text_output"] for event in events) == reference.text(expected)
    assert "most 1" in generate(gateway.grpc_address, "the bus", {"top_p": 2}).error
    assert "empty" in generate(gateway.grpc_address, "").error


def stream_all(gateway, requests):
    results = queue.SimpleQueue()
    with gateway.grpc() as client:
        client.start_stream(lambda result, error: results.put(error or result))
        for model, inputs, options in requests:
            client.async_stream_infer(model, inputs, **options)
        return [results.get(timeout=120) for _ in requests]


def test_one_stream_keeps_its_order_and_survives_an_error(gateway):
    requests = [("sleeper", 0.2), ("spare", 0), ("sleeper", -1), ("absent", 0), ("spare", 0)]
    results = stream_all(
        gateway, [(m, seconds(s), {"request_id": str(i)}) for i, (m, s) in enumerate(requests)]
    )
    assert [results[index].get_response().id for index in (0, 1, 4)] == ["0", "1", "4"]
    assert results[0].get_response().parameters["triton_final_response"].bool_param
    assert "time runs forwards" in results[2].message() and "NOT_FOUND" in results[3].message()


def test_sequences_keep_their_order_though_they_outnumber_tritons_slots(gateway):
    requests = [
        (
            "stateful",
            seconds(0),
            {"sequence_id": identity, "sequence_start": step == 0, "sequence_end": step == 4},
        )
        for step in range(5)
        for identity in (1, 2, 3, 4)
    ]
    turns = np.array([result.as_numpy("turn").item() for result in stream_all(gateway, requests)]).reshape(
        5, 4
    )
    assert (np.diff(turns, axis=0) == 1).all()


def test_a_model_with_priority_levels_answers_a_whole_burst(gateway):
    results = stream_all(gateway, [("levelled", seconds(0.01), {"priority": 1})] * 20)
    assert sorted(result.as_numpy("turn").item() for result in results) == list(range(1, 21))


@pytest.mark.parametrize("protocol", [grpcclient, httpclient])
def test_shared_memory_and_loading(gateway, protocol):
    client = gateway.grpc() if protocol is grpcclient else gateway.http()
    region = shared_memory.create_shared_memory_region("io", f"/gateway-test-{gateway.ports.http}", 16)
    try:
        shared_memory.set_shared_memory_region(region, [np.array([4, 5], np.int32)])
        client.register_system_shared_memory("io", f"/gateway-test-{gateway.ports.http}", 16)
        source, target = (
            protocol.InferInput("INT32", [1, 2], "INT32"),
            protocol.InferRequestedOutput("INT32_out"),
        )
        source.set_shared_memory("io", 8)
        target.set_shared_memory("io", 8, offset=8)
        client.infer("echo", [source], outputs=[target])
        assert shared_memory.get_contents_as_numpy(region, np.int32, [4]).tolist() == [4, 5, 4, 5]
        client.unregister_system_shared_memory("io")
    finally:
        shared_memory.destroy_shared_memory_region(region)
    config = gateway.http().get_model_config("spare") | {"max_batch_size": 3}
    client.load_model("spare", config=json.dumps(config))
    three_rows = [tensor("seconds", np.zeros((3, 1), np.float32), protocol)]
    assert client.infer("spare", three_rows).as_numpy("slept").shape == (3, 1)
    client.load_model("spare", config=json.dumps(config | {"max_batch_size": 1}))
    with pytest.raises(InferenceServerException, match="from 1 to 1"):
        client.infer("spare", three_rows)


def test_token_ids_are_decoded_for_a_model_that_takes_only_text(gateway, reference):
    ids = reference.tokenizer("the bus").input_ids
    expected = reference.greedy(ids, 5)
    assert generate(gateway.grpc_address, ids, greedy(5), model="text_only").ids == expected
    answer = gateway.request("/v1/completions", {"model": "text_only", "prompt": ids} | greedy(5)).json()
    assert answer["choices"][0]["text"] == reference.text(expected)


def test_a_gateway_behind_a_gateway_learns_the_class(gateway, tmp_path):
    def served():
        return gateway.metric("headway_requests_total", model="spare", sla="analytics", outcome="ok")

    before = served()
    with serving(tmp_path, "--triton", gateway.grpc_address) as outer:
        assert outer.request("/v2/models/spare/generate", {"seconds": 0}, sla="analytics").status == 200
    assert served() == before + 1


def test_a_raw_binary_request_is_one_row_of_the_only_input(gateway):
    def ask(model, body):
        return gateway.request(f"/v2/models/{model}/infer", body, inference_header_content_length=0)

    answer = ask("sleeper", body := np.float32([0, 0.001]).tobytes())
    length = int(answer.headers["inference-header-content-length"])
    outputs = json.loads(answer.body[:length])["outputs"]
    assert {tuple(output["shape"]) for output in outputs} == {(1, 2)} and body in answer.body[length:]
    assert ask("embed", b"the bus").status == 200
    assert "5 bytes do not fill 'seconds'" in ask("sleeper", bytes(5)).json()["error"]
    assert "one input" in ask("echo", bytes(4)).json()["error"]
