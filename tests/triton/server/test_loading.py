"""Loads of other people's models. The tests share a server, and each has models of its own."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from control_plane.triton.configs import allows_priority_levels, parameter, set_parameters
from control_plane.triton.connection import LoadFailed
from control_plane.triton.repository import Repository
from control_plane.triton.server.callee_loader import CalleeLoader
from control_plane.triton.server.process import TritonServer
from tests.support.clients import tensor
from tests.support.models import BROKEN
from tests.support.repositories import DOUBLER, add_caller, add_chain, add_model

TIMEOUT_S = 300


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("repository")


@pytest.fixture(scope="module")
def server(root):
    server = TritonServer(root)
    server.start()
    yield server
    server.stop(at_once=True)


def answer(server, model):
    return server.client.infer(model, [tensor("x", np.array([[1]], np.int32))]).as_numpy("y").item()


def refusal(server, model):
    with pytest.raises(InferenceServerException) as error:
        answer(server, model)
    return str(error.value)


def test_a_member_keeps_its_given_config_when_its_ensemble_loads(root, server):
    # As Python does with `__pycache__`, unless it is told not to.
    add_model(root, "writer", f"import os\nos.makedirs(__file__ + '.cache', exist_ok=True)\n{DOUBLER}")
    add_chain(root, "over_writer", "writer")
    config = Repository(root).config("writer")
    set_parameters(config, given="yes")
    server.load("writer", config)
    server.load("over_writer")
    assert parameter(server.config("writer"), "given") == "yes"


def test_a_callee_that_no_file_names_is_loaded_when_a_request_fails_with_its_tuned_config(root, server):
    add_caller(root, "secretive", '"neddih"[::-1]')
    add_model(root, "hidden")
    tuned = Repository(root).tuned_path("hidden", "chat")
    tuned.parent.mkdir()
    tuned.write_text((root / "hidden/config.pbtxt").read_text() + "dynamic_batching {}")
    server.load("secretive")
    error = refusal(server, "secretive")
    callees = CalleeLoader("secretive", Repository(root), "chat")
    assert not callees.load_missing(server, "x must be sorted", TIMEOUT_S)
    assert callees.load_missing(server, error, TIMEOUT_S) and answer(server, "secretive") == 2
    assert server.config("hidden").HasField("dynamic_batching")
    assert "only a failed request showed that it calls 'hidden'" in " ".join(callees.notes)

    server.unload("hidden")
    borrowed = CalleeLoader("secretive")
    assert borrowed.load_missing(server, refusal(server, "secretive"), TIMEOUT_S)
    assert borrowed.loaded == ["hidden"] and answer(server, "secretive") == 2


def test_a_broken_callee_is_blamed_once_a_request_needs_it(root, server):
    add_caller(root, "hopeful", '"broken"')
    add_model(root, "broken", BROKEN)
    callees = CalleeLoader("hopeful", Repository(root))
    callees.load(server, TIMEOUT_S)
    with pytest.raises(LoadFailed, match=r"'hopeful' calls 'broken', but .*the lookup table is missing"):
        callees.load_missing(server, "Model 'broken' is not ready.", TIMEOUT_S)


def test_a_python_model_without_its_file_is_refused_and_triton_lives(root, server):
    add_model(root, "empty")
    (root / "empty/1/model.py").unlink()
    with pytest.raises(LoadFailed, match=r"empty/1/model\.py is missing"):
        server.load("empty")
    assert server.healthy


def test_triton_refuses_levels_beside_preserve_ordering_and_its_reason_is_passed_on(root, server):
    levels = "dynamic_batching { preserve_ordering: true priority_levels: 2 default_priority_level: 2 }"
    add_model(root, "ordered", more=levels)
    with pytest.raises(LoadFailed, match="Only one priority level is allowed when 'preserve_ordering'"):
        server.load("ordered")
    config = Repository(root).config("ordered")
    assert not allows_priority_levels(config)
    config.dynamic_batching.preserve_ordering = False
    assert allows_priority_levels(config)
