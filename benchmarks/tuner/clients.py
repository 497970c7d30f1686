"""LoadGen's clients. They share no code with the tuner's load driver, whose promise they check."""

import json
import re
import select
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import grpc

from benchmarks.tuner.models import Case
from benchmarks.tuner.traffic import encoded_request

# Sends the sample of that index, and later says whether it was answered well.
Done = Callable[[bool], None]
Send = Callable[[int, Done], None]
_INFER = "/inference.GRPCInferenceService/ModelInfer"
_CALL_TIMEOUT_S = 30
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


@contextmanager
def over_grpc(address: str, case: Case, lengths: list[int]) -> Iterator[Send]:
    requests = [encoded_request(case, length) for length in lengths]
    with grpc.insecure_channel(address) as channel:
        infer = channel.unary_unary(_INFER)

        def send(index: int, done: Done) -> None:
            call = infer.future(requests[index], timeout=_CALL_TIMEOUT_S)
            call.add_done_callback(lambda ended: done(ended.code() == grpc.StatusCode.OK))

        yield send


@contextmanager
def over_http(address: str, case: Case, lengths: list[int], connections: int) -> Iterator[Send]:
    requests = [_http_request(case, length) for length in lengths]
    client = _HttpClient(address, connections)
    try:
        yield lambda index, done: client.send(requests[index], done)
    finally:
        client.close()


def _http_request(case: Case, length: int) -> bytes:
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, length]}
    tensor["parameters"] = {"binary_data_size": 4 * length}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    return (
        f"POST /v2/models/{case.name}/infer HTTP/1.1\r\nHost: localhost\r\n"
        f"Content-Length: {len(head) + 4 * length}\r\n"
        f"Inference-Header-Content-Length: {len(head)}\r\n\r\n{head}"
    ).encode() + bytes(4 * length)


class _HttpClient:
    """The caller's thread writes, and another reads. With no connection free, a request waits for one."""

    def __init__(self, address: str, connections: int) -> None:
        host, _, port = address.rpartition(":")
        self._place, self._poll, self._lock = (host, int(port)), select.epoll(), threading.Lock()
        self._sockets: dict[int, socket.socket] = {}
        self._received: dict[int, bytes] = {}
        self._open: dict[int, Done] = {}
        self._waiting: deque[tuple[bytes, Done]] = deque()
        self._idle = deque(self._connect() for _ in range(connections))
        self._is_closing = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def send(self, request: bytes, done: Done) -> None:
        with self._lock:
            if not self._idle:
                self._waiting.append((request, done))
                return
            self._write(self._idle.popleft(), request, done)

    def close(self) -> None:
        self._is_closing = True
        self._reader.join()
        for own in (*self._sockets.values(), self._poll):
            own.close()

    def _connect(self) -> int:
        connection = socket.create_connection(self._place)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets[number := connection.fileno()], self._received[number] = connection, b""
        self._poll.register(number, select.EPOLLIN)
        return number

    def _write(self, number: int, request: bytes, done: Done) -> None:
        self._open[number] = done
        # The reader finds a connection that has closed, and fails its request.
        with suppress(OSError):
            self._sockets[number].sendall(request)

    def _read(self) -> None:
        while not self._is_closing:
            for number, _ in self._poll.poll(0.1):
                try:
                    data = self._sockets[number].recv(1 << 16)
                except OSError:
                    data = b""
                if not data:
                    self._replace(number)
                    continue
                self._received[number] = received = self._received[number] + data
                head, blank, body = received.partition(b"\r\n\r\n")
                if blank and len(body) >= int(_CONTENT_LENGTH.search(head)[1]):
                    self._received[number] = b""
                    self._open.pop(number)(head[9:12] == b"200")
                    self._free(number)

    def _replace(self, number: int) -> None:
        with self._lock:
            if not (done := self._open.pop(number, None)):
                self._idle.remove(number)
            self._sockets.pop(number).close()
        if done:
            done(False)
        self._free(self._connect())

    def _free(self, number: int) -> None:
        with self._lock:
            if self._waiting:
                self._write(number, *self._waiting.popleft())
            else:
                self._idle.append(number)
