"""The gateway takes each message apart and writes it again. Triton itself says what the answer must be."""

import json

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from control_plane.gateway.requests.tensors import MAX_REQUEST_PARTS
from control_plane.model_contract.error_tags import ErrorTag, split_tag
from tests.support.clients import eventually

TYPED = {
    "BOOL": {"bool_contents": [True, False]},
    "UINT8": {"uint_contents": [0, 255]},
    "INT32": {"int_contents": [-(2**31), 7]},
    "UINT64": {"uint64_contents": [2**64 - 1, 0]},
    "FP32": {"fp32_contents": [0.1, -3e38]},
    "STRING": {"bytes_contents": ["語".encode(), b""]},
}


def typed(name, contents, shape=(1, 2), datatype=None):
    datatype = datatype or name.replace("STRING", "BYTES")
    return {"name": name, "datatype": datatype, "shape": shape, "contents": contents}


def infer(server, **fields):
    with grpc.insecure_channel(server.grpc_address) as channel:
        return service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
            service_pb2.ModelInferRequest(**fields)
        )


def stream(server, **fields):
    with grpc.insecure_channel(server.grpc_address) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return next(stub.ModelStreamInfer(iter([service_pb2.ModelInferRequest(**fields)])))


def outputs(response):
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {tensor.name: (tensor.datatype, list(tensor.shape), data) for tensor, data in pairs}


def test_typed_contents_get_the_answer_that_triton_gives(gateway, backend):
    request = {"model_name": "echo", "id": "r1", "inputs": [typed(*item) for item in TYPED.items()]}
    through, direct = infer(gateway, **request), infer(backend, **request)
    assert outputs(through) == outputs(direct) and len(outputs(direct)) == len(TYPED)
    assert (through.id, through.model_name, through.model_version) == ("r1", "echo", "1")


@pytest.mark.parametrize("asked", [[], [{"name": "text_output"}]])
def test_a_generation_in_typed_contents_is_counted_and_gains_no_output(gateway, backend, asked):
    options = json.dumps({"max_tokens": 5, "temperature": 0, "ignore_eos": True}).encode()
    inputs = [
        typed("input_ids", {"int_contents": [5, 6, 7]}, [3], "INT32"),
        typed("sampling_parameters", {"bytes_contents": [options]}, [1], "BYTES"),
    ]
    before = gateway.metric("headway_tokens_total", model="chat", kind="output")
    through, direct = (
        stream(server, model_name="chat", inputs=inputs, outputs=asked) for server in (gateway, backend)
    )
    assert outputs(through.infer_response) == outputs(direct.infer_response) != {}
    eventually(lambda: gateway.metric("headway_tokens_total", model="chat", kind="output") == before + 5)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": [typed("FP32", TYPED["INT32"])]}, "belong in fp32_contents"),
        ({"inputs": [typed("FP16", TYPED["FP32"])]}, "belong in raw_input_contents"),
        ({"inputs": [typed("FP32", TYPED["FP32"])], "raw_input_contents": [bytes(8)]}, "beside raw_input"),
        ({"inputs": [typed("FP32", {"fp32_contents": [1]})]}, "FP32"),
        ({"inputs": [{"name": "FP32", "datatype": "FP32", "shape": [1, 2]}]}, "FP32"),
        ({"outputs": [{"name": "x"}] * (MAX_REQUEST_PARTS + 1)}, "limit of 10,000"),
        ({"outputs": [{"parameters": {str(n): {} for n in range(MAX_REQUEST_PARTS)}}]}, "limit of 10,000"),
    ],
)
def test_a_malformed_message_is_refused_by_its_cause(gateway, fields, cause):
    with pytest.raises(grpc.RpcError) as caught:
        infer(gateway, model_name="echo", **fields)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT and cause in caught.value.details()


def test_an_engines_refusal_is_known_by_its_tag(gateway):
    """The gateway does not count an embedder's tokens against a limit, so this refusal is the engine's."""
    error = gateway.request("/v1/embeddings", {"model": "embed", "input": "bus " * 5000}).json()["error"]
    assert error["code"] == "context_length_exceeded" and split_tag(error["message"])[1] is None
    text = typed("text", {"bytes_contents": [b"bus " * 5000]}, [1, 1], "BYTES")
    assert split_tag(stream(gateway, model_name="embed", inputs=[text]).error_message)[1] is ErrorTag.TOO_LONG
