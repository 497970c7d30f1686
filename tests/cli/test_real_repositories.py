"""The commands on repositories with BLS, ragged inputs, sequences and misplaced files."""

import json

import numpy as np
import pytest

from tests.support.clients import tensor
from tests.support.commands import assert_refused, headway
from tests.support.foreign import PATIENT_SLA
from tests.support.gateway import serving
from tests.support.repositories import COUNTER, RAGGED, SEQUENCES, add_caller, add_chain, add_model


@pytest.fixture
def root(tmp_path):
    (tmp_path / "model_repository").mkdir()
    return tmp_path / "model_repository"


@pytest.fixture
def nested(root):
    """An ensemble, whose member calls another ensemble."""
    add_chain(root, "top", "caller", flag=RAGGED)
    add_caller(root, "caller", '"inner"')
    add_chain(root, "inner", "doubler", "doubler")
    add_model(root, "doubler")
    return root


def tuned(root, *arguments):
    (root.parent / "patient.yaml").write_text(PATIENT_SLA)
    result = headway(
        "tune", "--sla=patient.yaml", "--budget=2 trials of 1s", "--json", *arguments, cwd=root.parent
    )
    assert result.returncode == 0, result.stderr
    (model,) = json.loads(result.stdout)["models"]
    return model["model"], " ".join(model["notes"])


def test_a_model_is_served_with_all_that_it_calls_and_nothing_else(nested):
    add_model(nested, "unrelated")
    with serving(nested.parent, "--model", "top") as gateway, gateway.grpc() as client:
        assert client.infer("top", [tensor("x", np.array([[3]], np.int32))]).as_numpy("y").item() == 12
        assert not client.is_model_ready("unrelated")


def test_the_outermost_model_is_tuned_end_to_end_and_a_misplaced_flag_is_told(nested):
    (nested.parent / "lengths.yaml").write_text("prompt_tokens: {median: 9, p95: 20}")
    model, notes = tuned(nested, "--workload=lengths.yaml")
    assert model == "top" and "it belongs on the input 'x' in caller/config.pbtxt" in notes
    assert not (nested / "doubler/configs").exists()


def test_a_model_is_tuned_on_the_sequences_of_its_input_data(root):
    add_model(root, "counter", COUNTER, SEQUENCES % "")
    (root.parent / "steps.json").write_text(json.dumps({"data": [[{"x": [step]} for step in (1, 2, 3)]]}))
    assert "its sequences have 3 steps" in tuned(root, "--input-data=steps.json")[1]


def test_doctor_and_tune_say_where_a_config_lies(root):
    add_chain(root, "top", "doubler")
    (root / "top/config.pbtxt").rename(root / "top/1/config.pbtxt")
    for command in (["doctor"], ["tune", "--sla=chat"]):
        assert_refused(
            headway(*command, cwd=root.parent), 1, "top/config.pbtxt is missing, and one lies in 1/"
        )
