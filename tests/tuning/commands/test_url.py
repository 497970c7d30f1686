"""Sweeps and verifications of an OpenAI-compatible URL, which has no settings."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from control_plane.errors import HeadwayError
from control_plane.spec.mix import load_sla_mix
from control_plane.tuning.budget import BudgetLimit
from control_plane.tuning.commands.sweep import sweep_url
from control_plane.tuning.commands.verify import verify_models
from control_plane.tuning.request import Grid, TuneRequest


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.prompts.append(body["prompt"])
        if len(self.server.prompts) > self.server.answers:
            self.send_error(500)
            return
        chunk = {"choices": [{"text": "word"}], "usage": {"completion_tokens": body["max_tokens"]}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as server:
        server.prompts, server.answers, server.url = [], 10**9, f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def asked(tmp_path):
    (tmp_path / "loose.yaml").write_text("ttft: 60s\nattainment: 50%\n")
    return TuneRequest(
        load_sla_mix([str(tmp_path / "loose.yaml")]), models=("org/m",), output=tmp_path, seed=1
    )


def test_no_point_of_a_sweep_repeats_a_text_that_the_server_may_have_cached(server, asked):
    result = sweep_url(asked, Grid((20, 20.5), duration_s=0.5), server.url, None, print)
    assert [point.trial.met for point in result.points] == [10, 10]
    assert len(set(server.prompts)) == 20
    assert (result.setup.model, result.setup.cores) == (
        "org--m",
        None,
    ) and server.url in result.setup.hardware


def test_a_sweep_keeps_only_the_points_that_were_answered(server, asked):
    grid, server.answers = Grid((20, 40), duration_s=0.5), 10
    result = sweep_url(asked, grid, server.url, None, print)
    assert [point.rate_rps for point in result.points] == [20] and "HTTP 500" in str(result.error)
    with pytest.raises(HeadwayError, match="answered no request for 'org/m'"):
        sweep_url(asked, grid, server.url, None, print)


def test_a_url_is_verified_at_a_given_rate(server, asked):
    (result,) = verify_models(asked, BudgetLimit(30), 20, print, url=server.url)
    assert result.holds and result.sample.met == len(server.prompts)
