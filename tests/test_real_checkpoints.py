"""The default checkpoints, exported as on a user's first run."""

import pytest

from control_plane.export.install import export_missing
from control_plane.triton.configs import set_parameters
from control_plane.triton.repository import Repository, lay_out_bundled
from control_plane.triton.server.process import TritonServer
from tests.support.checkpoints import ReferenceLlm, reference_embeddings
from tests.support.clients import generate, generate_together, greedy, text_tensor

pytestmark = pytest.mark.checkpoints

TEXTS = [
    "The capital of France is",
    "日本語で「こんにちは」は",
    "Buses leave the depot every ten minutes, and riders who miss one wait for the next. " * 5,
    "def fibonacci(n):",
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    root = tmp_path_factory.mktemp("real") / "model_repository"
    lay_out_bundled(root)
    repository = Repository(root)
    export_missing(repository, ["chat", "embed"], print)
    with TritonServer(root) as server:
        yield repository, server


def test_chat_equals_transformers_alone_and_in_a_full_batch(real):
    repository, server = real
    config = repository.config("chat")
    set_parameters(config, step_token_budget=32, max_running_requests=8)
    server.load("chat", config)
    reference = ReferenceLlm(repository.manifest("chat").checkpoint)
    expected = [reference.greedy(text, 24) for text in TEXTS]
    assert generate(server.grpc_address, TEXTS[0], greedy(24)).ids == expected[0]
    answers = generate_together(server.grpc_address, [(text, greedy(24)) for text in TEXTS * 3])
    assert [answer.ids for answer in answers] == expected * 3
    assert [answer.text for answer in answers] == [reference.text(ids) for ids in expected * 3]


def test_embed_equals_transformers(real):
    repository, server = real
    server.load("embed_encoder")
    server.load("embed")
    actual = server.client.infer("embed", [text_tensor(TEXTS)]).as_numpy("embedding")
    expected = reference_embeddings(repository.manifest("embed").checkpoint, TEXTS)
    assert actual.shape == (4, 384) and (actual * expected).sum(axis=1).min() > 0.9999
