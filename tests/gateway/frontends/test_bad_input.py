import gzip
import json
import socket

import grpc
import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.clients import tensor, text_tensor

INFER = "/v2/models/echo/infer"


def infer_body(**changes):
    return {"inputs": [{"name": "INT32", "datatype": "INT32", "shape": [1, 2], "data": [1, 2]} | changes]}


@pytest.fixture(scope="module")
def strict(in_front):
    with in_front({"limits": {"max_body": "1MB", "upload_timeout": "10m"}}) as started:
        yield started


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "words"),
    [
        (INFER, b"{oops", {}, 400, "not valid JSON"),
        (INFER, b"\xff\xfe\xfd", {}, 400, "not valid JSON"),
        (INFER, b"[]", {}, 400, "JSON object"),
        pytest.param(INFER, b"[" * 200_000, {}, 400, "nested too deeply", id="deep"),
        pytest.param(INFER, b"[" + b"[]," * 300_000, {}, 413, "lists and objects", id="many"),
        (INFER, {"inputs": [3]}, {}, 400, "each input"),
        (INFER, infer_body(shape=[2]), {}, 400, "must have the shape [-1, -1]"),
        (INFER, infer_body(shape=[1, 3]), {}, 400, "has 2 values"),
        (INFER, infer_body(shape=[9, 0], data=[]), {}, 400, "from 1 to 8"),
        (INFER, infer_body(shape=[1, -2]), {}, 400, "needs a shape"),
        (INFER, infer_body(data=[1, 2.5]), {}, 400, "not INT32"),
        (INFER, infer_body(data=[1, 2**31]), {}, 400, "outside the range"),
        (INFER, infer_body(name="int32"), {}, 400, "no input 'int32'"),
        (INFER, infer_body(datatype="FP32"), {}, 400, "must be INT32"),
        (INFER, infer_body(datatype="BYTES", data=["\ud800", ""]), {}, 400, "surrogate"),
        (INFER, infer_body(parameters={"binary_data_size": 99}), {}, 400, "binary_data_size"),
        (INFER, infer_body() | {"parameters": {"a": [1]}}, {}, 400, "the parameter 'a'"),
        (INFER, infer_body(), {"inference_header_content_length": "x"}, 400, "Header-Content-Length"),
        (INFER, infer_body(), {"sla": "chta"}, 400, "did you mean 'chat'"),
        (INFER, infer_body(), {"x_headway_timeout_ms": "nan"}, 400, "x-headway-timeout-ms"),
        (INFER, b"plain", {"content_encoding": "gzip"}, 400, "not valid gzip"),
        pytest.param(INFER, b" " * 1_000_001, {}, 413, "1000000 bytes", id="large"),
        pytest.param(INFER, b" " * 40_000_000, {}, 413, "1000000 bytes", id="more than sockets hold"),
        pytest.param(
            INFER, gzip.compress(b" " * 50_000_000), {"content_encoding": "gzip"}, 413, "limit", id="bomb"
        ),
        ("/v2/models/chat/infer", {"inputs": []}, {}, 400, "decoupled"),
        ("/v2/models/ehco/infer", infer_body(), {}, 404, "did you mean 'echo'"),
        ("/v2/models/echo/versions/7/infer", infer_body(), {}, 404, "7"),
        ("/v2/models/absent/config", None, {}, 404, "absent"),
        ("/v2/repository/index", {"ready": "yes"}, {}, 400, "RepositoryIndex"),
        ("/elsewhere", None, {}, 404, "no GET route"),
    ],
)
def test_http_refusals_are_specific(strict, path, body, headers, status, words):
    answer = strict.request(path, body, **headers)
    assert (answer.status, words in answer.json()["error"]) == (status, True), answer.body
    assert strict.request(INFER, infer_body()).status == 200


def test_grpc_refusals_are_specific(strict):
    with grpc.insecure_channel(strict.grpc_address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff\xff\xff")
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    for model, inputs, code in [
        ("echo", [tensor("FP32", np.zeros((1, 300_000), np.float32))], "RESOURCE_EXHAUSTED"),
        ("embed", [text_tensor([""])], "INVALID_ARGUMENT"),
        ("absent", [], "NOT_FOUND"),
    ]:
        with pytest.raises(InferenceServerException, match=code):
            strict.grpc().infer(model, inputs)


def stall_an_upload(gateway):
    stalled = socket.create_connection(("127.0.0.1", gateway.ports.http))
    stalled.sendall(f"POST {INFER} HTTP/1.1\r\nhost: x\r\ncontent-length: 100\r\n\r\n{{".encode())
    return stalled


def test_a_stalled_upload_holds_up_nobody(strict):
    with stall_an_upload(strict):
        assert strict.request(INFER, infer_body()).status == 200


def test_a_stalled_upload_is_cut_off(in_front):
    with in_front({"limits": {"upload_timeout": "0.5s"}}) as gateway, stall_an_upload(gateway) as stalled:
        answer = stalled.makefile("rb").read()
    assert answer.startswith(b"HTTP/1.1 408") and b"stalled after 1 bytes" in answer


def test_unknown_names_make_no_metric_series(strict):
    def series():
        """Of requests. Others come and go with time."""
        page = strict.request("/metrics").body
        assert b"made_up" not in page
        return {line.rpartition(b" ")[0] for line in page.splitlines() if b'sla="' in line}

    def ask(name):
        strict.request(f"/v2/models/{name}/infer", infer_body())
        strict.request("/v1/embeddings", {"model": name, "input": "x"})
        strict.request(INFER, infer_body(), sla=name)

    ask("made_up")
    before = series()
    for name in ("made_up_second", "made_up_third"):
        ask(name)
    assert before and series() <= before
    assert "Traceback" not in strict.log


@pytest.mark.parametrize("kinds_of_byte", [1, 256])
def test_a_large_compressed_body_is_read_whole_and_one_cut_short_is_refused(gateway, kinds_of_byte):
    data = np.random.default_rng(0).integers(kinds_of_byte, size=3 * 2**20, dtype=np.uint8).tobytes()
    sent = {"name": "UINT8", "datatype": "UINT8", "shape": [1, len(data)]}
    sent["parameters"] = {"binary_data_size": len(data)}
    head = json.dumps(
        {"inputs": [sent], "outputs": [{"name": "UINT8_out", "parameters": {"binary_data": True}}]}
    )
    body = gzip.compress(head.encode() + data)
    headers = {"content_encoding": "gzip", "inference_header_content_length": len(head)}
    assert gateway.request(INFER, body, **headers).body.endswith(data)
    assert "cut short" in gateway.request(INFER, body[:-9], **headers).json()["error"]
