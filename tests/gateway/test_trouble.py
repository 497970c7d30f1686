"""A bad day: the gateway says what is wrong, and recovers."""

import gzip
import http.client
import http.server
import json
import logging
import os
import queue
import resource
import select
import shutil
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.utils import InferenceServerException

from control_plane.gateway.errors import as_request_error
from control_plane.triton.metrics import read_page
from tests.support import models
from tests.support.clients import eventually, tensor
from tests.support.commands import descendants, headway
from tests.support.gateway import fetch, serving

SLEEP = "/v2/models/sleeper/generate"
KSERVE = "/inference.GRPCInferenceService"
CHAT = {"model": "chat", "messages": [{"role": "user", "content": "bus"}], "max_tokens": 1}
BROKEN_WRITERS = """
import sys

if "serve" in sys.orig_argv:
    from control_plane.gateway.frontends.kserve import generate_json, json_tensors
    from control_plane.gateway.upstreams import protobuf

    for module in generate_json, json_tensors, protobuf:
        module.write_response = lambda *_: 1 // 0
"""


def status(gateway):
    return headway("status", "--server", gateway.grpc_address).stdout


def is_ready(gateway, what="health"):
    return gateway.request(f"/v2/{what}/ready").status == 200


def test_a_hung_model_is_reported_though_every_client_gives_up(in_front, backend, holds):
    settings = {"limits": {"hang_timeout": "4s"}, "models": {"holder": {"fallback": "spare_holder"}}}
    hold = f"http://{backend.http_address}/v2/models/holder/generate"
    with in_front(settings) as gateway, ThreadPoolExecutor() as pool:
        pool.submit(fetch, hold, {"path": str(path := holds.path())})
        eventually(path.with_suffix(".began").exists)
        quick = holds.path(released=True)
        eventually(lambda: holds.send(gateway, quick, x_headway_timeout_ms=300).result().status == 200)
        assert holds.send(gateway, quick).result().headers["x-headway-model"] == "spare_holder"
        assert not is_ready(gateway) and not is_ready(gateway, "models/holder")
        assert gateway.metric("headway_model_up", model="holder") == 0
        assert "holder: not ready; it has hung" in status(gateway)
        assert f"holder on {backend.grpc_address} has answered nothing for 4s" in gateway.log
        path.touch()
        eventually(lambda: is_ready(gateway))


def test_a_request_that_is_abandoned_is_a_miss_only_once_its_target_has_passed(in_front, holds, tmp_path):
    (hasty := tmp_path / "hasty.yaml").write_text("latency: 0.001ms")
    with in_front({"slas": [str(hasty)]}) as gateway:
        for sla in ("patient", "hasty"):
            with closing(http.client.HTTPConnection(gateway.http_address)) as connection:
                body = json.dumps({"path": str(path := holds.path())})
                connection.request("POST", "/v2/models/holder/generate", body, {"x-headway-sla": sla})
                eventually(path.with_suffix(".began").exists)
            eventually(path.with_suffix(".cancelled").exists)
        judged = [one for one in gateway.samples() if one.name == "headway_sla_requests_total"]
    assert [(one.labels["sla"], one.labels["met"], one.value) for one in judged] == [("hasty", "false", 1)]


@pytest.mark.parametrize("workers", [1, 2])
def test_its_own_triton_is_restarted_when_it_hangs_or_freezes(tmp_path, workers):
    def answers():
        return gateway.request(SLEEP, {"seconds": 0}, x_headway_timeout_ms=1800).status == 200

    models.add_python_model(tmp_path / "models", "sleeper")
    settings = {"limits": {"hang_timeout": "4s"}}
    with serving(tmp_path, "--repository=models", f"--workers={workers}", config=settings) as gateway:
        gateway.request(SLEEP, {"seconds": 3600}, x_headway_timeout_ms=3000)
        eventually(lambda: answers() and "'sleeper' has hung; starting it again" in gateway.log)
        eventually(lambda: is_ready(gateway))
        # Triton itself fails the calls to a model whose process is stopped.
        (stub,) = (one for one in descendants(gateway.process) if one.name().startswith("triton_python"))
        stub.suspend()
        eventually(lambda: answers() and gateway.log.count("has hung; starting it again") >= 2)
        (triton,) = (one for one in descendants(gateway.process) if one.name() == "tritonserver")
        triton.suspend()
        eventually(lambda: "Triton is frozen; starting it again" in gateway.log)
        eventually(answers)
        assert "restarts of Triton" in status(gateway)


def test_a_tokenizer_that_cannot_be_read_is_a_503_until_it_can(in_front, backend, tmp_path):
    (folder := tmp_path / "tokenizer").mkdir()
    with in_front({"models": {"chat": {"tokenizer": str(folder)}}}) as gateway:
        assert gateway.request("/v1/chat/completions", CHAT).status == 503
        assert not is_ready(gateway) and "cannot be read" in status(gateway)
        assert gateway.metric("headway_sla_requests_total", met="false") == 1
        shutil.copytree(backend.root / "chat/1", draft := tmp_path / "draft")
        draft.rename(folder)
        eventually(lambda: is_ready(gateway))
        assert gateway.request("/v1/chat/completions", CHAT).status == 200


def test_an_unexpected_error_is_logged_with_its_frames_and_without_its_text(caplog):
    def read_prompt():
        raise KeyError("a user's secret")

    with caplog.at_level(logging.ERROR), pytest.raises(KeyError) as raised:
        read_prompt()
    error = as_request_error(raised.value)
    assert "KeyError" in caplog.text and "in read_prompt" in caplog.text
    assert "secret" not in caplog.text + str(error) and not error.refused


def test_an_unexpected_error_counts_as_a_failure(in_front, backend, tmp_path):
    folder = shutil.copytree(backend.root / "chat/1", tmp_path / "tokenizer")
    (folder / "chat_template.jinja").write_text("{{ 1 // 0 }}")
    with in_front({"models": {"chat": {"tokenizer": str(folder)}}}) as gateway:
        assert gateway.request("/v1/chat/completions", CHAT).status == 500
        assert gateway.metric("headway_requests_total", outcome="failed") == 1
        assert gateway.metric("headway_sla_requests_total", met="false") == 1
        eventually(lambda: "ZeroDivisionError" in gateway.log)


def test_an_answer_that_cannot_be_written_counts_as_a_failure(tmp_path):
    """The gateway is given a bug in each of its writers."""
    (tmp_path / "sitecustomize.py").write_text(BROKEN_WRITERS)
    models.add_python_model(tmp_path / "models", "sleeper")
    seconds = {"name": "seconds", "datatype": "FP32", "shape": [1, 1], "data": [0]}
    with serving(tmp_path, "--repository=models", env=os.environ | {"PYTHONPATH": str(tmp_path)}) as gateway:
        assert gateway.request("/v2/models/sleeper/infer", {"inputs": [seconds]}).status == 500
        assert gateway.request(SLEEP, {"seconds": 0}).status == 500
        assert b"ZeroDivisionError" in gateway.request(f"{SLEEP}_stream", {"seconds": 0}).body
        with gateway.grpc() as client:
            inputs, errors = [tensor("seconds", np.zeros((1, 1), np.float32))], queue.SimpleQueue()
            with pytest.raises(InferenceServerException, match="ZeroDivisionError"):
                client.infer("sleeper", inputs)
            client.start_stream(lambda result, error: errors.put(error))
            client.async_stream_infer("sleeper", inputs)
            assert "ZeroDivisionError" in str(errors.get(timeout=120))
        assert gateway.metric("headway_requests_total") == 5
        assert gateway.metric("headway_requests_total", outcome="failed") == 5
        assert gateway.metric("headway_sla_requests_total", met="false") == 5


@pytest.fixture
def page_server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.server.answer)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}/metrics"
        yield server
        server.shutdown()


BROKEN_PAGES = (
    b"HTTP/1.1 200 OK\r\ncontent-length: 999\r\n\r\nnv_a 1\n",
    b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nff\r\nnv_a 1\n",
    b'HTTP/1.0 200 OK\r\n\r\nnv_a 1\nnv_b{model="ch',
    b"HTTP/1.0 200 OK\r\n\r\n<html>\n",
    b"HTTP/1.0 200 OK\r\n\r\n\xff\n",
    b"nonsense",
)


def test_a_broken_metrics_page_is_left_out_and_shown_to_be(backend, page_server, tmp_path):
    for page_server.answer in BROKEN_PAGES:
        with pytest.raises(OSError, match="the page is"):
            read_page(page_server.url, timeout_s=120)
    page_server.answer = BROKEN_PAGES[2]
    where = f"--triton={backend.grpc_address}", f"--triton-metrics={page_server.url}"
    with serving(tmp_path, *where, f"--repository={backend.root}", "--state=.") as gateway:
        own_page = f"http://127.0.0.1:{gateway.ports.metrics}/metrics"
        assert b"nv_a" not in fetch(own_page).body
        assert gateway.metric("headway_replica_metrics_up") == 0
        assert "its metrics cannot be read" in status(gateway)
        page_server.answer = b"HTTP/1.0 200 OK\r\n\r\nnv_a 1\n"
        eventually(lambda: b"nv_a 1" in fetch(own_page).body)


@pytest.mark.parametrize(("access", "statuses"), [("metrics_port", [401, 200]), ("admin", [401, 401])])
def test_the_metrics_can_be_closed(in_front, access, statuses):
    with in_front(
        {"admin_key": "admin", "tenants": {"a": {"key": "a"}}, "metrics_access": access}
    ) as gateway:
        pages = [f"http://127.0.0.1:{port}/metrics" for port in (gateway.ports.http, gateway.ports.metrics)]
        assert [fetch(page).status for page in pages] == statuses
        assert [fetch(pages[0], key=key).status for key in ("a", "admin")] == [403, 200]


def test_refused_bodies_are_not_kept(in_front):
    bomb = gzip.compress(bytes(70 * 2**20))
    with in_front() as gateway, ThreadPoolExecutor(10) as pool:
        process = psutil.Process(gateway.process.pid)
        before = process.memory_info().rss
        answers = pool.map(lambda _: gateway.request(SLEEP, bomb, content_encoding="gzip"), range(20))
        assert {answer.status for answer in answers} == {413}
        assert process.memory_info().rss - before < 64 * 2**20


@pytest.mark.parametrize("method", ["ModelInfer", "ModelReady"])
def test_refused_grpc_messages_are_not_kept(in_front, method):
    with in_front() as gateway, grpc.insecure_channel(gateway.grpc_address) as channel:
        process = psutil.Process(gateway.process.pid)
        before, call = process.memory_info().rss, channel.unary_unary(f"{KSERVE}/{method}")
        # Full collections would free them in the end, so the most that it held counts.
        for _ in range(24):
            assert call.future(bytes(16 * 2**20)).code() != grpc.StatusCode.OK
            assert process.memory_info().rss - before < 12 * 16 * 2**20


@contextmanager
def cut_off_after(port, size_bytes):
    """A proxy that passes on only the start of what each client sends. Yields its address."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
                left_bytes, other = size_bytes, {self.request: server, server: self.request}
                while data := (source := select.select(list(other), [], [])[0][0]).recv(2**16):
                    if source is server or left_bytes > 0:
                        other[source].sendall(data)
                    left_bytes -= len(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


def test_large_grpc_uploads_are_bounded_together_and_need_a_key(in_front):
    def upload(key):
        channel = stack.enter_context(grpc.insecure_channel(proxy, [("grpc.use_local_subchannel_pool", 1)]))
        call = channel.unary_unary(f"{KSERVE}/ModelInfer")
        return call.future(bytes(4 * 10**6), timeout=120, metadata=[("authorization", f"Bearer {key}")])

    settings = {"limits": {"max_body": "4MiB"}, "tenants": {"a": {"key": "a"}}}
    with in_front(settings) as gateway, ExitStack() as stack:
        proxy = stack.enter_context(cut_off_after(gateway.ports.grpc, 3 * 10**6))
        assert upload("wrong").code() == grpc.StatusCode.UNAUTHENTICATED
        uploads = []
        eventually(lambda: uploads.append(upload("a")) or any(one.done() for one in uploads))
        refused = next(one for one in uploads if one.done())
        assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "[queue_full]" in refused.details()
        assert sum(not one.done() for one in uploads) >= 8
        assert gateway.metric("headway_refusals_total", reason="queue_full") >= 1
        assert gateway.request(SLEEP, {"seconds": 0}, key="a").status == 200
    assert "Traceback" not in gateway.log


def test_idle_connections_make_way_at_the_open_file_limit(in_front):
    with in_front() as gateway, ExitStack() as stack:
        process = psutil.Process(gateway.process.pid)
        process.rlimit(resource.RLIMIT_NOFILE, (limit := process.num_fds() + 200, limit))

        def connect():
            stack.enter_context(socket.create_connection(("127.0.0.1", gateway.ports.http)))
            return "raise the limit" in gateway.log

        eventually(connect)
        eventually(lambda: process.num_fds() < limit - 10)
        assert gateway.request(SLEEP, {"seconds": 0}).status == 200
