"""What HTTP clients may do on a connection, and work that is too large for the event loop."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.clients import eventually
from tests.support.commands import descendants

BODY = b'{"seconds": 0}'
POST = b"POST /v2/models/sleeper/generate HTTP/1.1\r\nhost: x\r\n"
SIZED = b"content-length: %d\r\n\r\n%b" % (len(BODY), BODY)
LAST = b"GET /v2/health/live HTTP/1.1\r\nconnection: close\r\n\r\n"


def exchange(gateway, *pieces):
    with socket.create_connection(("127.0.0.1", gateway.ports.http), timeout=120) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in pieces:
            connection.sendall(piece)
        return connection.makefile("rb").read()


def statuses(answers):
    return [int(part[:3]) for part in answers.split(b"HTTP/1.1 ")[1:]]


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        pytest.param(POST + SIZED + b"GET /absent HTTP/1.1\r\n\r\n" + LAST, [200, 404, 200], id="pipelined"),
        pytest.param(
            POST + b'transfer-encoding: chunked\r\n\r\n4\r\n{"se\r\na\r\nconds": 0}\r\n0\r\n\r\n' + LAST,
            [200, 200],
            id="chunked",
        ),
        pytest.param(
            POST + b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\n" + SIZED + LAST,
            [200, 200],
            id="offers HTTP/2",
        ),
        pytest.param(POST.replace(b"1.1", b"1.0") + SIZED, [200], id="HTTP/1.0"),
        pytest.param(b"POST /absent HTTP/1.1\r\n" + SIZED + LAST, [404, 200], id="unread body"),
        pytest.param(POST + b"transfer-encoding: chunked\r\n" + SIZED, [400], id="two lengths"),
        pytest.param(b"\x16\x03\x01 hello", [400], id="TLS"),
    ],
)
def test_requests_are_answered_in_order_however_they_are_cut(gateway, sent, expected):
    assert statuses(exchange(gateway, sent)) == expected
    if 400 not in expected:
        assert statuses(exchange(gateway, *(sent[at : at + 7] for at in range(0, len(sent), 7)))) == expected


def test_a_client_that_expects_100_continue_gets_it(gateway):
    with socket.create_connection(("127.0.0.1", gateway.ports.http), timeout=120) as connection:
        connection.sendall(POST + b"expect: 100-continue\r\n" + SIZED.removesuffix(BODY))
        answers = connection.makefile("rb")
        assert answers.readline().startswith(b"HTTP/1.1 100")
        connection.sendall(BODY + LAST)
        assert statuses(answers.read()) == [200, 200]


def test_headers_have_a_limit(gateway):
    head = b"GET /v2/health/live HTTP/1.1\r\nx-padding: ".ljust(64 * 1024 + 1, b"a")
    answer = exchange(gateway, head)
    assert statuses(answer) == [431] and b"65536 bytes" in answer


def test_a_client_that_leaves_cancels_its_request(gateway, holds):
    connection = http.client.HTTPConnection(gateway.http_address)
    connection.request("POST", "/v2/models/holder/generate", json.dumps({"path": str(path := holds.path())}))
    eventually(path.with_suffix(".began").exists)
    connection.close()
    eventually(path.with_suffix(".cancelled").exists)


def test_large_json_is_read_and_written_while_others_are_served(in_front):
    data = np.random.default_rng(0).random(100_000, np.float32).tolist()
    body = {"inputs": [{"name": "FP32", "datatype": "FP32", "shape": [1, len(data)], "data": data}]}
    with in_front() as gateway, ThreadPoolExecutor() as pool:

        def echoed():
            answer = gateway.request("/v2/models/echo/infer", body).json()
            return np.float32(answer["outputs"][0]["data"]).tolist()

        assert echoed() == data
        helper = descendants(gateway.process)[-1]
        helper.suspend()
        large = pool.submit(echoed)
        try:
            for _ in range(20):
                assert gateway.request("/v2/models/sleeper/generate", BODY).status == 200
            assert not large.done()
        finally:
            helper.resume()
        assert large.result() == data
        body["inputs"][0]["shape"] = [1, 5]
        assert b"has 100000 values" in gateway.request("/v2/models/echo/infer", body).body
