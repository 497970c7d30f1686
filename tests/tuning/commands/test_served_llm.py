"""Tunes of llama.cpp's server."""

import json
import shlex
import signal

import psutil
import pytest

from tests.support.commands import assert_refused, descendants, headway, read_until, start, wait_until_gone
from tests.support.gateway import serving
from tests.support.llama_cpp import MODEL, SLOTS, llama_command, llama_server

OPTIONS = ["--model", MODEL, "--sla=patient.yaml", "--workload=short.yaml", "--seed=0"]
BUDGET = "--budget=4 trials of 2s"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "patient.yaml").write_text("ttft: 20s\ntpot: 5s\nattainment: 90%\n")
    (tmp_path / "short.yaml").write_text("prompt_tokens: 8\noutput_tokens: 24\n")
    return tmp_path


@pytest.fixture
def command(tiny_gguf):
    return shlex.join([*llama_command(tiny_gguf), "--port", "{port}", "--api-key", "sesame-key"])


def result_of(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["models"][0]


def test_a_launched_server_is_tuned_over_the_flags_that_are_named_and_verified(folder, command):
    choices = ["--set", "parallel=4,many"]
    done = headway("tune", "--launch", command, *choices, *OPTIONS, BUDGET, "--json", cwd=folder)
    result = result_of(done)
    assert "starting the server with --parallel 4" in done.stderr
    assert any(
        note.startswith("--parallel many was left out, since the server stopped") for note in result["notes"]
    )
    assert f"--parallel {result['settings'].get('--parallel', SLOTS)}" in result["server"]["command"]
    assert result["goodput_rps"] > 0 and not (folder / "model_repository").exists()
    written = [path.read_text() for path in (folder / "headway-results/acme--tiny").rglob("*.*")]
    assert len(written) >= 5 and "sesame" not in "".join([*written, done.stdout, done.stderr])

    verified = headway(
        "verify", "--launch", command, *OPTIONS, "--rate=20", "--budget=1 trial of 2s", "--json", cwd=folder
    )
    assert result_of(verified)["holds"] and result_of(verified)["settings"] == result["settings"]


def test_a_running_server_gets_a_limit_that_the_gateway_takes_as_written(folder, tiny_gguf):
    with llama_server(tiny_gguf) as server:
        assert_refused(
            headway("tune", "--url", server.url, "--model=tiny", "--sla=chat", cwd=folder), 2, MODEL
        )
        result = result_of(headway("tune", "--url", server.url, *OPTIONS, BUDGET, "--json", cwd=folder))
        assert result["settings"].keys() == {"max_in_flight"} and not result["server"]["command"]
        verified = headway(
            "verify",
            "--url",
            server.url,
            *OPTIONS,
            "--rate=20",
            "--budget=1 trial of 2s",
            "--json",
            cwd=folder,
        )
        assert result_of(verified)["settings"] == result["settings"]
        with serving(folder, "--url", server.url, "--config", result["server"]["gateway_file"]) as gateway:
            assert gateway.metric("headway_in_flight_limit_rows") == result["settings"]["max_in_flight"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_server_is_stopped_however_the_tune_ends(folder, command, number):
    with start("tune", "--launch", command, *OPTIONS, "--budget=1000 trials", cwd=folder) as tuning:
        read_until(tuning, "profiling")
        family = descendants(tuning)
        (server,) = [one for one in family if one.name() == "llama-server"]
        assert {own.laddr.ip for own in server.net_connections() if own.status == psutil.CONN_LISTEN} == {
            "127.0.0.1"
        }
        tuning.send_signal(number)
        wait_until_gone(family)


def test_bad_options_and_a_server_that_does_not_start_are_explained(folder, command):
    def tune(*options):
        return headway("tune", "--sla=chat", *options, cwd=folder)

    assert_refused(tune("--launch", command), 2, "one --model")
    assert_refused(tune("--set=a=1"), 2, "--launch")
    assert_refused(tune("--launch", command, "--url=http://localhost:1", "--model=m"), 2, "give one")
    assert_refused(
        tune("--launch", f"{command} --no-such-flag", "--model=m"), 1, "stopped with status", "--no-such-flag"
    )
