"""`headway serve` with a Triton of its own."""

import signal
import socket

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import models
from tests.support.clients import eventually, tensor
from tests.support.commands import assert_refused, descendants, headway, read_until, start, wait_until_gone
from tests.support.gateway import serving
from tests.support.programs import reserved_port

LOADS_WHEN_TOLD = f"""{models.SLEEPER}
    def initialize(self, arguments):
        import os
        while not os.path.exists("go"):
            time.sleep(0.01)
"""


@pytest.fixture
def folder(tmp_path):
    models.add_python_model(
        tmp_path / "model_repository", "holder", models.HOLDER, config=models.HOLDER_CONFIG
    )
    return tmp_path


def test_it_serves_the_tuned_config_and_whatever_else_loads(own_repository, tmp_path):
    root = own_repository.root
    tuned = (root / "chat/config.pbtxt").read_text()
    for key, value in {"max_in_flight": "7", "tuned_hardware": "an abacus"}.items():
        tuned += f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
    (root / "chat/configs").mkdir()
    (root / "chat/configs/documents.pbtxt").write_text(tuned)
    models.add_python_model(root, "broken", models.BROKEN)
    models.add_python_model(
        root, "levelled", rows=4, more="dynamic_batching { priority_levels: 2 default_priority_level: 1 }"
    )
    with serving(tmp_path, "--sla", "Documents") as gateway:
        assert {model.id for model in gateway.openai().models.list()} == {"chat", "embed", "levelled"}
        assert gateway.request("/v2/health/ready").status == 200
        assert gateway.request("/v1/embeddings", {"model": "embed", "input": "bus"}).status == 200
        limits = [
            gateway.metric("headway_in_flight_limit_rows", model=model)
            for model in ("chat", "embed", "levelled")
        ]
        assert limits == [7, 128, 8]
        assert gateway.http().get_model_config("levelled")["dynamic_batching"]["priority_levels"] == 0
        assert "the hardware was 'an abacus'" in gateway.log and "the lookup table is missing" in gateway.log


def test_sigterm_drains(folder, holds):
    with serving(folder) as gateway:
        path, held = holds.occupy(gateway)
        children = descendants(gateway.process)
        gateway.process.send_signal(signal.SIGTERM)
        eventually(lambda: gateway.request("/v2/health/ready").status == 503)
        assert holds.send(gateway, holds.path(released=True)).result().status == 503
        path.touch()
        assert (held.result().status, gateway.process.wait()) == (200, 0)
        assert not (folder / "ready.json").exists()
        wait_until_gone(children)


@pytest.mark.parametrize("victim", ["tritonserver", "triton_python_backend_stub"])
def test_when_triton_dies_callers_get_503_and_it_is_restarted(folder, holds, victim):
    with serving(folder, config={"models": {"holder": {"max_in_flight": 1}}}) as gateway:
        _, held = holds.occupy(gateway)
        queued = holds.queue(gateway)
        next(process for process in descendants(gateway.process) if process.name() == victim).kill()
        assert (held.result().status, queued.result().status) == (503, 503)
        eventually(lambda: holds.send(gateway, holds.path(released=True)).result().status == 200)


def test_without_a_triton_it_answers_503(tmp_path):
    with serving(tmp_path, "--triton", f"127.0.0.1:{reserved_port()}") as gateway:
        assert [gateway.request(f"/v2/health/{probe}").status for probe in ("live", "ready")] == [200, 503]
        assert gateway.request("/v1/embeddings", {"model": "embed", "input": "bus"}).status == 503


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port", "--metrics-port"])
def test_a_named_port_is_an_error_if_it_is_taken_while_triton_starts(folder, flag):
    port = reserved_port()
    arguments = "serve", "--http-port=0", "--grpc-port=0", f"{flag}={port}"
    models.add_python_model(folder / "model_repository", "late", LOADS_WHEN_TOLD)
    with start(*arguments, cwd=folder) as process:
        read_until(process, "starting Triton")
        with socket.create_server(("127.0.0.1", port)):
            (folder / "go").touch()
            said = process.stderr.read()
    assert process.returncode == 1 and "Traceback" not in said
    assert f"port {port} on 127.0.0.1 is in use" in said and flag in said


def test_a_named_port_that_is_in_use_is_refused_before_triton_starts(folder):
    with socket.create_server(("127.0.0.1", port := reserved_port())):
        result = headway("serve", "--http-port=0", f"--grpc-port={port}", cwd=folder)
    assert_refused(result, 1, f"port {port} on 127.0.0.1 is in use", "--grpc-port")
    assert "starting Triton" not in result.stderr


def test_serving_beyond_loopback_needs_keys(tmp_path):
    assert_refused(headway("serve", "--host", "0.0.0.0", cwd=tmp_path), 2, "--allow-anonymous")


def test_a_configs_queue_timeout_applies_to_the_gateways_queue(tmp_path):
    policy = "dynamic_batching { default_queue_policy { allow_timeout_override: true } }"
    models.add_python_model(tmp_path / "model_repository", "timed", more=policy)
    with serving(tmp_path, config={"models": {"timed": {"max_in_flight": 1}}}) as gateway:
        client = gateway.grpc()
        client.async_infer("timed", [tensor("seconds", np.float32([[100]]))], lambda result, error: None)
        eventually(lambda: gateway.metric("headway_in_flight_rows") == 1)
        with pytest.raises(InferenceServerException, match="timeout expired"):
            client.infer("timed", [tensor("seconds", np.float32([[0]]))], timeout=50_000)
