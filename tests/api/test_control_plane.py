"""A gateway remembers traffic, so each test that sends any has a gateway of its own."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from control_plane.triton.server.process import TritonServer
from tests.support.clients import eventually, tensor
from tests.support.gateway import serving
from tests.support.models import add_python_model

ADMIN, TENANT = "admin-key", "tenant-key"
AS_TENANT = {"authorization": f"Bearer {TENANT}"}
FIXED_COST = """
import time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.01 + 0.02 * len(requests))
        inputs = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]) for x in inputs]
"""
CONFIG = """
backend: "python"
max_batch_size: 4
input [{ name: "x" data_type: TYPE_FP32 dims: [2] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [2] }]
instance_group [{ count: 1 kind: KIND_CPU }]
"""
LOOSE = {"yaml": "name: loose\nlatency: 20s\nattainment: 90%"}
# It runs until it is stopped, on a config that is not the model's own.
ENDLESS = {
    "model": "fixed",
    "rates_rps": [5],
    "duration": "1h",
    "settings": {"max_batch_size": "8"},
    "fresh": True,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    add_python_model(root := tmp_path_factory.mktemp("api") / "models", "fixed", FIXED_COST, config=CONFIG)
    (root / "fixed/configs").mkdir()
    facts = {"tuned_sla": "mixed", "tuned_goodput_rps": "75", "max_in_flight": "6"}
    (root / "fixed/configs/mixed.pbtxt").write_text(
        CONFIG
        + "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in facts.items())
    )
    return root


@pytest.fixture(scope="module")
def gateway(root):
    config = {"admin_key": ADMIN, "tenants": {"acme": {"key": TENANT}}}
    mix = ["--sla", "analytics:70", "--sla", "chat:30"]
    with serving(root.parent, "--repository", root, *mix, config=config) as started:
        yield started


@pytest.fixture(scope="module")
def call(gateway, connect):
    return connect(gateway, ADMIN)


def live_config(client):
    return client.get_model_config("fixed", headers=AS_TENANT).config


def start_endless_sweep(call, client, **more):
    stream = call("Sweep", **ENDLESS, **more)
    eventually(lambda: stream.done() or live_config(client).max_batch_size == 8)
    assert not stream.done(), stream.details()
    return stream


def ending(stream):
    """A stream's status comes only once its messages have been read."""
    with pytest.raises(grpc.RpcError) as caught:
        list(stream)
    return caught.value.code().name, caught.value.details()


def infer(client):
    client.infer("fixed", [tensor("x", np.ones((1, 2), np.float32))], headers=AS_TENANT)


def test_it_has_reflection_and_health(call):
    assert {"headway.v1.ControlPlane", "inference.GRPCInferenceService"} <= set(call.database.get_services())
    request = health_pb2.HealthCheckRequest(service="headway.v1.ControlPlane")
    answer = health_pb2_grpc.HealthStub(call.channel).Check(request)
    assert answer.status == answer.SERVING


def test_the_status_of_a_gateway_that_serves_a_mix(call):
    status = call("GetStatus")
    assert status.version and status.ready and status.config_name == "mixed"
    assert not status.taking_traffic and not status.HasField("job")
    (model,) = status.models
    assert (model.name, model.ready, model.max_in_flight, model.queued) == ("fixed", True, 6, 0)
    assert (model.tuned_sla, model.tuned_goodput_rps) == ("mixed", 75)
    classes = {each.name: each for each in status.classes}
    assert [name for name, each in classes.items() if each.is_default] == ["analytics"]
    assert (classes["chat"].attainment, classes["chat"].targets_s["ttft"]) == (0.99, 0.5)
    assert not classes["analytics"].HasField("attainment")


@pytest.mark.parametrize("method", ["Tune", "Verify", "Sweep", "Simulate", "GetStatus"])
def test_only_the_admin_may_call(call, method):
    assert call.refusal(method, key="")[0] == "UNAUTHENTICATED"
    assert call.refusal(method, key="wrong")[0] == "UNAUTHENTICATED"
    assert call.refusal(method, key=TENANT)[0] == "PERMISSION_DENIED"


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"models": ["../fixed"]}, "INVALID_ARGUMENT", "cannot be a name"),
        ({"models": ["fixd"]}, "NOT_FOUND", "did you mean 'fixed'"),
        ({"config_name": "../../outside"}, "INVALID_ARGUMENT", "config_name"),
        ({"slas": [{"yaml": "name: ../outside\nlatency: 1s"}]}, "INVALID_ARGUMENT", "cannot be a name"),
        ({"slas": [{"yaml": "latency: 1s\nmodels: [../fixed]"}]}, "INVALID_ARGUMENT", "cannot be a name"),
        # The gateway's folder does hold this SLA file.
        ({"slas": [{"name": "patient.yaml"}]}, "INVALID_ARGUMENT", "has no class"),
        ({"slas": [{"yaml": "patient.yaml"}]}, "INVALID_ARGUMENT", "has no keys"),
        ({"slas": [{"yaml": "latency: 500"}]}, "INVALID_ARGUMENT", "needs a unit"),
        ({"slas": [{"name": "chat", "share": 1}, LOOSE]}, "INVALID_ARGUMENT", "give every SLA a share"),
        ({"workload": {"text": "patient.yaml"}}, "INVALID_ARGUMENT", "workload"),
    ],
)
def test_bad_requests_are_refused_and_no_path_is_read(call, fields, code, words):
    refusal = call.refusal("Tune", **fields)
    assert refusal[0] == code and words in refusal[1], refusal


def test_bytes_that_are_no_request_are_refused(call):
    with pytest.raises(grpc.RpcError) as caught:
        simulate = call.channel.unary_unary("/headway.v1.ControlPlane/Simulate")
        simulate(b"\xff\xff", metadata=[("authorization", f"Bearer {ADMIN}")])
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_a_tune_writes_a_config_and_leaves_a_profile_to_simulate(call, gateway, root):
    before = live_config(gateway.grpc())
    assert call.refusal("Simulate", slas=[LOOSE])[0] == "FAILED_PRECONDITION"

    *lines, last = call(
        "Tune", slas=[LOOSE], budget="2 trials of 2s", seed=1, pricing={"price_per_hour": 0.5}
    )
    assert lines and all(each.progress for each in lines)
    result = last.result
    assert result.model == "fixed" and result.feasible and result.proof.passed
    assert result.goodput_rps == result.proof.rate_rps > 0
    assert result.configs["fixed"] == (root / "fixed/configs/loose.pbtxt").read_text()
    assert json.loads(result.json)["config"] == str(root / "fixed/configs/loose.pbtxt")
    assert live_config(gateway.grpc()) == before

    simulation = call("Simulate", slas=[LOOSE], rate_rps=5, settings=dict(result.settings))
    assert simulation.passed and simulation.rate_rps == 5 < simulation.goodput_rps
    assert simulation.settings == result.settings and simulation.latencies_ms["latency_p50"] > 0


def test_a_sweep_of_a_mix_on_an_inline_trace(call):
    trace = "timestamp,prompt_tokens\n" + "".join(f"{second},8\n" for second in range(200))
    *_, last = call(
        "Sweep",
        slas=[LOOSE | {"share": 1}, {"name": "Analytics", "share": 1}],
        workload={"text": trace},
        input_data=json.dumps({"data": [{"x": [1, 2]}]}),
        rates_rps=[30],
        concurrencies=[2],
        duration="1s",
        seed=1,
    )
    by_rate, by_callers = last.result.points
    assert (by_rate.rate_rps, by_callers.concurrency) == (30, 2)
    assert {each.name for each in by_rate.trial.classes} == {"loose", "analytics"}
    assert by_callers.trial.requests > 0 and json.loads(last.result.json)


def test_one_job_runs_at_a_time_and_a_cancel_restores_the_config(call, gateway):
    before = live_config(gateway.grpc())
    stream = start_endless_sweep(call, gateway.grpc())
    job = call("GetStatus").job
    assert (job.method, job.models, job.stopping) == ("Sweep", ["fixed"], False)
    assert call.refusal("Tune")[0] == call.refusal("Verify")[0] == "ABORTED"
    stream.cancel()
    eventually(lambda: not call("GetStatus").HasField("job"))
    assert live_config(gateway.grpc()) == before
    assert call("GetStatus").models[0].max_in_flight == 6


@pytest.fixture(scope="module")
def borrowed(root):
    with TritonServer(root) as server:
        server.load("fixed")
        yield server
        server.stop(at_once=True)


def test_traffic_stops_a_job_and_keeps_the_next_from_starting(borrowed, connect, tmp_path):
    before = live_config(borrowed.client)
    with serving(tmp_path, "--triton", borrowed.grpc_address) as gateway:
        stream = start_endless_sweep(call := connect(gateway), borrowed.client)
        infer(gateway.grpc())
        code, message = ending(stream)
        assert code == "ABORTED" and "allow_live_traffic" in message
        assert live_config(borrowed.client) == before

        infer(gateway.grpc())
        assert call("GetStatus").taking_traffic
        assert {call.refusal(method)[0] for method in ("Tune", "Verify", "Sweep")} == {"FAILED_PRECONDITION"}


def test_traffic_past_the_gateway_counts_and_a_shutdown_restores_the_config(borrowed, connect, tmp_path):
    before, enough = live_config(borrowed.client), threading.Event()

    def keep_busy():
        while not enough.is_set():
            infer(borrowed.client)

    with serving(tmp_path, "--triton", borrowed.grpc_address) as gateway, ThreadPoolExecutor() as pool:
        call = connect(gateway)
        traffic = pool.submit(keep_busy)
        try:
            code, message = call.refusal("Sweep", rates_rps=[5], duration="1s")
        finally:
            enough.set()
        traffic.result()
        assert code == "FAILED_PRECONDITION" and "Triton is answering" in message

        infer(gateway.grpc())
        stream = start_endless_sweep(call, borrowed.client, allow_live_traffic=True)
        gateway.process.terminate()
        code, message = ending(stream)
        assert code == "UNAVAILABLE" and "shutting down" in message
        assert live_config(borrowed.client) == before
        assert gateway.process.wait() == 0


def test_a_killed_gateway_still_restores_the_config(borrowed, connect, tmp_path):
    before = live_config(borrowed.client)
    with serving(tmp_path, "--triton", borrowed.grpc_address) as gateway:
        stream = start_endless_sweep(connect(gateway), borrowed.client)
    assert ending(stream)[0] == "UNAVAILABLE"
    assert live_config(borrowed.client) == before


def test_serving_imports_none_of_the_tuner():
    script = "import sys, control_plane.cli.main, control_plane.api.service; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"scipy", "plotly", "control_plane.tuning.commands.tune"} & set(modules)
