"""An OpenAI-compatible server that answers as a test tells it to, for what no local server does."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 11, "completion_tokens": 2}


def events(*documents):
    return b"".join(
        b"data: %b\n\n" % (each if each == b"[DONE]" else json.dumps(each).encode()) for each in documents
    )


def says_hello(route, body):
    if not body.get("stream"):
        return 200, {"choices": [{"index": 0, "message": {"content": "hello"}}], "usage": USAGE}
    pieces = [{"choices": [{"index": 0, "delta": {"content": text}}]} for text in ("hel", "lo")]
    pieces[-1]["choices"][0]["finish_reason"] = "stop"
    usage = [{"choices": [], "usage": USAGE}] if body.get("stream_options", {}).get("include_usage") else []
    return 200, events(*pieces, *usage, b"[DONE]")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path == "/v1/models":
            self._send(200, {"data": [{"id": "far", "owned_by": server.maker, "max_model_len": 99}]})
        else:
            self._send(*server.pages.get(self.path, (404, {})))

    def do_POST(self):
        route, server = self.path.removeprefix("/v1/"), self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if route in ("embeddings", "rerank"):
            self._send(404, {})
        elif "headway_describe" in body.get("vllm_xargs", {}):
            self._send(
                200, {"kv_transfer_params": server.slots and {"headway_describe": {"slots": server.slots}}}
            )
        else:
            server.seen.append(body)
            server.headers.append(self.headers)
            self._send(*server.answer(route, body))

    def _send(self, status, content, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_server(answer=says_hello, maker="someone", slots=None):
    """Its one model is `far`. With `slots`, it passes for a vLLM that has Headway's scheduler."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.maker, server.slots, server.seen, server.headers = answer, maker, slots, [], []
        server.pages, server.url = (
            dict.fromkeys(("/health", "/metrics"), (200, b"")),
            f"http://127.0.0.1:{server.server_port}/v1",
        )
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
