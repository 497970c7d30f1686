"""A stream carries an error's text without its code, so the gateway must work the code out."""

import asyncio
from unittest import mock

import grpc
import pytest

from control_plane.gateway import errors
from control_plane.gateway.requests.request import Generation, SubRequest
from control_plane.gateway.requests.tensors import Tensor, TensorRequest
from control_plane.gateway.upstreams import triton as upstream_module
from control_plane.gateway.upstreams.triton import TritonUpstream
from control_plane.gateway.upstreams.upstream import Call
from control_plane.model_contract.hints import SchedulingHints
from control_plane.triton.connection import Address
from control_plane.triton.metrics import model_metrics
from control_plane.triton.server.process import TritonServer
from tests.support.clients import eventually, greedy
from tests.support.gateway import serving
from tests.support.models import add_python_model

REFUSER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            error = pb_utils.TritonError(request.inputs()[0].as_numpy()[0].decode())
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(pb_utils.InferenceResponse(error=error), final)
"""
CONFIG = """
backend: "python"
model_transaction_policy { decoupled: true }
input [{ name: "say" data_type: TYPE_STRING dims: [1] }]
output [{ name: "said" data_type: TYPE_STRING dims: [1] }]
instance_group [{ kind: KIND_CPU }]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    add_python_model(root := tmp_path_factory.mktemp("models"), "refuser", REFUSER, config=CONFIG)
    with TritonServer(root) as started:
        started.load("refuser")
        yield started


@pytest.fixture(scope="module")
def another_gateway(server, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("gateway"), "--triton", server.grpc_address, "--state=.") as started:
        yield started


def saying(text, **more):
    return TensorRequest([Tensor.of_strings("say", [1], [text.encode()])], **more)


def refusals(server, requests):
    async def send():
        upstream, caught = TritonUpstream(Address.parse(server.grpc_address)), []
        model = await upstream.describe("refuser")
        for request in requests:
            with pytest.raises(errors.RequestError) as refusal:
                await upstream.infer(
                    Call(model, SubRequest(request, None, 1, 1), SchedulingHints(), (), mock.Mock())
                )
            caught.append(refusal.value)
        await upstream.close()
        return caught

    return asyncio.run(send())


@pytest.mark.parametrize("upstream", ["server", "another_gateway"])
@pytest.mark.parametrize(
    ("sent", "kind", "words"),
    [
        (saying("it broke"), errors.Failed, "it broke"),
        (saying("too odd [invalid]"), errors.Invalid, "too odd"),
        (saying("too long [context_length_exceeded]"), errors.TooLong, "too long"),
        (saying("the maximum model length is 9"), errors.TooLong, "is 9"),
        (saying("no room [queue_full]"), errors.Shed, "no room"),
        (saying("not now [unavailable]"), errors.Unavailable, "not now"),
        (saying("", outputs={"other": {}}), errors.Invalid, "'refuser'"),
        (saying("", version="7"), errors.NotFound, "version 7 is not found"),
        (TensorRequest(), errors.Invalid, "required input(s)."),
    ],
)
def test_each_error_of_a_stream_gets_its_status(request, upstream, sent, kind, words):
    (error,) = refusals(request.getfixturevalue(upstream), [sent])
    assert error.http_status == kind.http_status and isinstance(error, kind) and str(error).endswith(words)


def test_a_flood_of_quick_errors_leaves_triton_running(server):
    assert {str(error) for error in refusals(server, [saying("no")] * 5000)} == {"no"}


@pytest.mark.parametrize("is_understood", [True, False])
def test_an_llms_answer_is_ended_by_its_engine_and_only_failing_that_by_cancelling(
    tiny_repository, monkeypatch, is_understood
):
    """Triton 2.51 crashes on about one in 2,000 streams that are cancelled while it writes to them."""
    monkeypatch.setattr(upstream_module, "_CANCEL_GRACE_S", 600)
    if not is_understood:
        monkeypatch.setattr(upstream_module, "CANCEL", "unknown_to_an_older_engine")

    async def leave(upstream, model):
        request = SubRequest(None, Generation(b"the", None, greedy(4000)), 1, 1, 4000, streams=True)
        call = Call(model, request, SchedulingHints(), (), lambda _: answering.cancel())
        await asyncio.wait([answering := asyncio.create_task(upstream.infer(call))])

    async def codes(address):
        upstream, streams = TritonUpstream(Address.parse(address)), []
        model, opened = await upstream.describe("chat"), upstream._stream
        upstream._stream = lambda *given, **named: streams.append(opened(*given, **named)) or streams[-1]
        for _ in range(200 if is_understood else 1):
            await leave(upstream, model)
        await upstream.close()
        return {await stream.code() for stream in streams}

    with TritonServer(tiny_repository.root) as server:
        server.load("chat")
        assert (grpc.StatusCode.CANCELLED in asyncio.run(codes(server.grpc_address))) != is_understood
        if is_understood:
            eventually(lambda: not model_metrics(server.metrics_url, "chat")["headway_llm_kv_used_tokens"])
            assert model_metrics(server.metrics_url, "chat")["headway_llm_step_tokens_total"] < 200 * 2000
        server.stop(at_once=True)
