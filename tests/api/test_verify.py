"""`headway verify` and the Verify call, on a model that sleeps 40 ms for each batch of two.

So it carries at most 50 requests a second on any machine, and the SLAs leave a slow one ample room.
"""

import json

import pytest

from tests.support.commands import assert_refused, headway
from tests.support.foreign import add_fixed_cost
from tests.support.gateway import serving

PATIENT = "name: patient\nattainment: 90%\nlatency: 20s\n"
# Queues at ABSURD_RPS outgrow this within two seconds, so that the verdict comes quickly.
BRISK = "name: brisk\nattainment: 90%\nlatency: 1s\n"
RECORDED_RPS, ABSURD_RPS = 10, 150
BUDGET = "2 trials of 5s"
RECORD = {"tuned_format": 1, "tuned_sla": "patient", "tuned_goodput_rps": RECORDED_RPS}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    add_fixed_cost(root := folder / "models", "fixed")
    (root / "fixed/configs").mkdir()
    (root / "fixed/configs/patient.pbtxt").write_text(
        (root / "fixed/config.pbtxt").read_text()
        + "\ndynamic_batching {}\n"
        + "".join(f'parameters {{ key: "{k}" value {{ string_value: "{v}" }} }}\n' for k, v in RECORD.items())
    )
    (folder / "patient.yaml").write_text(PATIENT)
    (folder / "brisk.yaml").write_text(BRISK)
    return root


def files(root):
    """Triton's Python backend caches bytecode beside a model, whoever loads it."""
    every = (each for each in root.parent.rglob("*") if each.is_file() and "__pycache__" not in each.parts)
    return {each: each.read_bytes() for each in every}


def verify(root, *arguments):
    before = files(root)
    done = headway("verify", "--repository", root, "--seed=1", "--json", *arguments, cwd=root.parent)
    assert files(root) == before
    return done


def test_the_command_finds_that_the_recorded_goodput_holds(root):
    done = verify(root, "--sla=patient.yaml", f"--budget={BUDGET}")
    assert done.returncode == 0, done.stderr
    (model,) = json.loads(done.stdout)["models"]
    assert (model["model"], model["holds"], model["rate_rps"]) == ("fixed", True, RECORDED_RPS)
    assert model["config"] == str(root / "fixed/configs/patient.pbtxt") and model["requests"] > 0
    assert model["evidence"] in ("proven", "estimated") and len(model["goodput_interval_rps"]) == 2
    assert "fixed: the SLA 'patient' holds at 10" in done.stderr


def test_the_command_exits_with_3_at_a_rate_that_cannot_hold(root):
    done = verify(
        root, "--sla=brisk.yaml", "--config-name=patient", f"--rate={ABSURD_RPS}", f"--budget={BUDGET}"
    )
    assert_refused(done, 3, "fixed", f"does not hold at {ABSURD_RPS} requests/s")
    (model,) = json.loads(done.stdout)["models"]
    assert (model["holds"], model["rate_rps"], model["error"]) == (False, ABSURD_RPS, None)


def test_the_command_needs_a_tuned_config_or_a_rate(root):
    assert_refused(verify(root, "--sla=brisk.yaml"), 2, "fixed")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "run 'headway tune' first"),
        (["--rate=0"], "a rate must be above 0"),
        (["--rate=nan"], "a rate must be above 0"),
        (["--budget=5"], "--budget"),
        (["--url=localhost/v1"], "--url: should be like"),
        (["--key-variable=KEY"], "the key of a --url"),
    ],
)
def test_bad_options_are_refused_and_no_repository_is_laid_out(tmp_path, arguments, words):
    assert_refused(headway("verify", "--sla=chat", *arguments, cwd=tmp_path), 2, words)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def gateway(root, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("gateway"), "--repository", root) as started:
        yield started


def test_the_call_gives_either_verdict_as_a_result(root, gateway, connect):
    call, before = connect(gateway), (files(root), gateway.grpc().get_model_config("fixed"))

    *lines, last = call("Verify", slas=[{"yaml": PATIENT}], budget=BUDGET, seed=1)
    held = last.result
    assert lines and all(each.progress for each in lines)
    assert (held.model, held.holds, held.rate_rps) == ("fixed", True, RECORDED_RPS)
    assert held.sample.requests == json.loads(held.json)["requests"] > 0

    *_, last = call(
        "Verify", slas=[{"yaml": BRISK}], config_name="patient", rate_rps=ABSURD_RPS, budget=BUDGET, seed=1
    )
    assert (last.result.holds, last.result.rate_rps, last.result.error) == (False, ABSURD_RPS, "")
    assert (files(root), gateway.grpc().get_model_config("fixed")) == before


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"rate_rps": 0}, "INVALID_ARGUMENT", "a rate must be above 0"),
        ({"budget": "1s"}, "INVALID_ARGUMENT", "budget: give at least"),
        ({"models": ["fixed", "fixd"]}, "NOT_FOUND", "did you mean 'fixed'"),
    ],
)
def test_bad_calls_are_refused(gateway, connect, fields, code, words):
    refusal = connect(gateway).refusal("Verify", **fields)
    assert refusal[0] == code and words in refusal[1], refusal
