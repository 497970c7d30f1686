"""`rerank`, `transcribe` and an image classifier in the real server."""

import numpy as np
import pytest
import tritonclient.grpc as grpcclient

from control_plane.engine.speech.audio import cut_at_pauses, decode_audio
from control_plane.triton.server.process import TritonServer
from tests.support.audio import audio_file, noise, tone
from tests.support.batching import batches, infer_together, load_waiting_for
from tests.support.checkpoints import ReferenceWhisper, reference_logits, reference_scores
from tests.support.clients import tensor

LONG_PAIR = ("the bus", "riders wait " * 150)


@pytest.fixture(scope="module")
def triton(media_repository):
    with TritonServer(media_repository.root) as server:
        server.load("rerank_encoder")
        server.load("transcribe_encoder")
        yield server


@pytest.fixture(scope="module")
def whisper(tiny_whisper):
    return ReferenceWhisper(tiny_whisper)


def strings(name, rows):
    return tensor(name, np.array([[row] for row in rows], object))


def pair_inputs(*pairs):
    queries, documents = zip(*pairs, strict=True)
    return [strings("query", queries), strings("document", documents)]


def texts(result):
    return [text.decode() for text in result.as_numpy("text").ravel()]


def heard(file):
    return cut_at_pauses(decode_audio(file, "it", 600), 30 * 16_000)


def test_pairs_share_a_batch_and_bad_ones_fail_alone(triton, media_repository, tiny_reranker):
    pairs = [("the bus", "a long gap"), ("the", "bus a long gap"), ("riders", "the bus waits " * 60)]
    load_waiting_for(triton, media_repository, "rerank", 7)
    requests = [pairs[:2], [LONG_PAIR], pairs[2:], [("bus", "gap"), ("bus", "")], [(b"\xff", "bus")]]
    two, long, one, empty, invalid = infer_together(
        triton, "rerank", [pair_inputs(*pair) for pair in requests]
    )
    scores = np.concatenate([two.as_numpy("score"), one.as_numpy("score")])
    assert scores.shape == (3, 1)
    assert scores[:, 0] == pytest.approx(reference_scores(tiny_reranker, pairs), abs=1e-5)
    # The first two have the same tokens in nearly the same places, and differ in their types.
    assert abs(scores[0, 0] - scores[1, 0]) > 1e-3
    assert "305 tokens, but the limit is 256" in long.message()
    assert "document 1 is empty" in empty.message() and "the query is not valid UTF-8" in invalid.message()
    assert batches(triton, "rerank_encoder", 3) == {2: 1, 1: 1}


def test_a_long_pair_is_cut_when_the_config_says_so(triton, media_repository, tiny_reranker):
    load_waiting_for(triton, media_repository, "rerank", 1, truncate="true")
    (score,) = triton.client.infer("rerank", pair_inputs(LONG_PAIR)).as_numpy("score")
    expected = reference_scores(tiny_reranker, [LONG_PAIR], truncation=True, max_length=256)
    assert score == pytest.approx(expected, abs=1e-5)


def test_clips_of_any_length_rate_and_format_share_a_batch(triton, media_repository, whisper):
    files = [
        audio_file(tone(0.5, 300, 8000), "wav", 8000),
        audio_file(tone(21, 2000, 48_000), "flac", 48_000, "stereo"),
        audio_file(noise(30), "mp3", 44_100),
        audio_file(np.concatenate([noise(27, 1), tone(30, 900), noise(12, 2)]), "flac"),
    ]
    load_waiting_for(triton, media_repository, "transcribe", 4, encoder_batch_size=4)
    results = infer_together(triton, "transcribe", [[strings("audio", [file])] for file in files])
    expected = [whisper.text(*heard(file)) for file in files]
    assert [text for result in results for text in texts(result)] == expected
    assert len(set(expected)) == 4
    # Rows left the decoder's batch at different steps.
    assert len({len(whisper.ids(chunk)) for file in files for chunk in heard(file)}) > 2
    assert batches(triton, "transcribe", 4) == {4: 1}
    # The last file has three chunks.
    assert batches(triton, "transcribe_encoder", 6) == {4: 1, 2: 1}


def test_each_request_of_a_batch_has_its_own_options_and_its_own_failure(triton, media_repository, whisper):
    good, other = audio_file(noise(3)), audio_file(tone(9))
    requests = [
        ([good], {"language": "de", "max_tokens": 3}),
        ([good, b"RIFF" + bytes(100)], None),
        ([good, other], {"language": "FR"}),
        ([good], {"language": "xx"}),
        ([audio_file(tone(11))], None),
        ([good], {"language": "fr", "ignore_eos": True}),
    ]
    load_waiting_for(triton, media_repository, "transcribe", 8, max_audio_seconds=10)
    short, corrupt, french, unknown, long, endless = infer_together(
        triton,
        "transcribe",
        [[strings("audio", files)] for files, _ in requests],
        [own for _, own in requests],
    )
    assert texts(short) == [whisper.text(*heard(good), language="de", max_new_tokens=3)]
    assert texts(french) == [whisper.text(*heard(file), language="fr") for file in (good, other)]
    assert texts(endless)[0].startswith(texts(french)[0]) and texts(endless)[0] != texts(french)[0]
    assert "audio file 1 cannot be decoded" in corrupt.message()
    assert "'xx': use one of: de, en, fr" in unknown.message() and "limit of 10 s" in long.message()
    assert {error.status() for error in (corrupt, unknown, long)} == {"StatusCode.INVALID_ARGUMENT"}


def test_images_share_a_batch_and_get_their_labels(triton, media_repository, tiny_resnet):
    images = np.random.default_rng(0).normal(size=(3, 3, 32, 24)).astype(np.float32)
    expected = reference_logits(tiny_resnet, images)
    load_waiting_for(triton, media_repository, "resnet", 3)
    results = infer_together(
        triton, "resnet", [[tensor("pixel_values", rows)] for rows in np.split(images, [1])]
    )
    assert np.concatenate([result.as_numpy("logits") for result in results]) == pytest.approx(
        expected, abs=1e-4
    )
    assert batches(triton, "resnet", 3) == {3: 1}

    outputs = [grpcclient.InferRequestedOutput("logits", class_count=5)]
    ranked = triton.client.infer("resnet", [tensor("pixel_values", images)], outputs=outputs).as_numpy(
        "logits"
    )
    labels = np.array(["bus", "tram", "night ferry", "vélo", "taxi"])
    assert [row.decode().split(":")[2] for row in ranked[0]] == labels[np.argsort(-expected[0])].tolist()
