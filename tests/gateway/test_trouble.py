"""A bad day: the gateway says what is wrong, and recovers."""

import gzip
import http.client
import http.server
import json
import logging
import resource
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psutil
import pytest

from control_plane.gateway.errors import as_request_error
from control_plane.triton.metrics import read_page
from tests.support import models
from tests.support.clients import eventually
from tests.support.commands import descendants, headway
from tests.support.gateway import fetch, serving

SLEEP = "/v2/models/sleeper/generate"
CHAT = {"model": "chat", "messages": [{"role": "user", "content": "bus"}], "max_tokens": 1}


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
    with in_front() as gateway:
        process = psutil.Process(gateway.process.pid)
        before = process.memory_info().rss
        assert {gateway.request(SLEEP, bomb, content_encoding="gzip").status for _ in range(20)} == {413}
        assert process.memory_info().rss - before < 5 * 64 * 2**20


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
