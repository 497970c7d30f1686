"""`embed` and its encoder in the real server."""

import numpy as np
import pytest

from tests.support.batching import batches, infer_together, load_waiting_for
from tests.support.checkpoints import reference_embeddings
from tests.support.clients import tensor, text_tensor

TEXTS = ["the bus", "a long gap", "riders wait", "the bus waits " * 60]


def test_texts_of_any_lengths_share_a_batch_and_the_long_one_runs_apart(triton, tiny_repository, tiny_bert):
    triton.load("embed_encoder")
    load_waiting_for(triton, tiny_repository, "embed", 4)
    results = infer_together(triton, "embed", [[text_tensor([text])] for text in TEXTS])
    actual = np.concatenate([result.as_numpy("embedding") for result in results])
    assert (actual * reference_embeddings(tiny_bert, TEXTS)).sum(axis=1).min() > 0.9999
    assert batches(triton, "embed", 4) == {4: 1}
    assert batches(triton, "embed_encoder", 4) == {3: 1, 1: 1}


def test_bad_texts_fail_alone(triton, tiny_repository, tiny_bert):
    triton.load("embed_encoder")
    load_waiting_for(triton, tiny_repository, "embed", 7)
    requests = [[""], [b"\xff"], ["the bus", "riders"], ["bus " * 300], ["bus", "x" * 200_000]]
    empty, invalid, good, long, huge = infer_together(
        triton, "embed", [[text_tensor(texts)] for texts in requests]
    )
    assert "empty" in empty.message() and "UTF-8" in invalid.message()
    assert (
        "302 tokens, but the limit is 256" in long.message() and "text 1 has 200000 bytes" in huge.message()
    )
    assert {error.status() for error in (empty, invalid, long, huge)} == {"StatusCode.INVALID_ARGUMENT"}
    assert good.as_numpy("embedding") == pytest.approx(reference_embeddings(tiny_bert, requests[2]), abs=1e-5)


def test_a_long_text_is_cut_when_the_config_says_so(triton, tiny_repository, tiny_bert):
    triton.load("embed_encoder")
    load_waiting_for(triton, tiny_repository, "embed", 1, truncate="true")
    actual = triton.client.infer("embed", [text_tensor(["bus " * 300])]).as_numpy("embedding")
    assert actual == pytest.approx(reference_embeddings(tiny_bert, ["bus " * 254]), abs=1e-5)


def test_the_onnx_backend_batches_and_isolates_a_bad_request(triton, tiny_repository):
    def inputs(*rows):
        ids = np.array(rows, np.int64)
        return [tensor("input_ids", ids), tensor("attention_mask", np.ones_like(ids))]

    load_waiting_for(triton, tiny_repository, "embed_encoder", 3)
    pair, single = infer_together(triton, "embed_encoder", [inputs([2, 7, 3], [2, 8, 3]), inputs([2, 8, 3])])
    assert batches(triton, "embed_encoder", 3) == {3: 1}
    assert pair.as_numpy("sentence_embedding")[1] == pytest.approx(
        single.as_numpy("sentence_embedding")[0], abs=1e-6
    )
    good, bad = infer_together(triton, "embed_encoder", [inputs([2, 7, 3], [2, 8, 3]), inputs([2, 10**6, 3])])
    assert good.as_numpy("sentence_embedding") == pytest.approx(pair.as_numpy("sentence_embedding"), abs=1e-6)
    assert "out of" in bad.message()
