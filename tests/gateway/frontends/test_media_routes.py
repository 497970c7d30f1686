"""`/v1/rerank`, `/v1/audio/transcriptions`, and the example that uses the routes together."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest
import transformers

from control_plane.engine.speech.audio import decode_audio
from control_plane.model_contract.parameters import MAX_AUDIO_BYTES
from tests.support.audio import audio_file, noise
from tests.support.checkpoints import CORPUS, ReferenceWhisper, reference_scores
from tests.support.gateway import serving

EXAMPLE = Path(__file__).parents[3] / "examples/ask.py"
CLIP = audio_file(noise(9), "mp3", 22_050)


@pytest.fixture(scope="module")
def media(media_repository, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("gateway"), "--repository", media_repository.root) as started:
        yield started


def rerank(gateway, **fields):
    return gateway.request(
        "/v1/rerank", {"model": "rerank", "query": "the bus", "documents": ["a gap"]} | fields
    )


def test_many_documents_come_back_in_order_of_relevance(media, tiny_reranker):
    words = " ".join(CORPUS).split()
    # More than one part holds.
    documents = [" ".join(words[index % 7 :][: 1 + index]) for index in range(70)]
    pairs = [("the bus", document) for document in documents]
    expected = 1 / (1 + np.exp(-np.array(reference_scores(tiny_reranker, pairs))))
    answer = rerank(media, documents=[{"text": documents[0]}, *documents[1:]]).json()
    order = [result["index"] for result in answer["results"]]
    scores = [result["relevance_score"] for result in answer["results"]]
    assert sorted(order) == list(range(70)) and scores == sorted(scores, reverse=True)
    assert scores == pytest.approx(expected[order], abs=1e-5)
    assert [result["document"]["text"] for result in answer["results"]] == [documents[at] for at in order]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_reranker)
    assert answer["usage"]["total_tokens"] == sum(len(tokenizer(*pair).input_ids) for pair in pairs)

    best = rerank(media, documents=documents, top_n=2, return_documents=False).json()["results"]
    assert best == [
        {"index": at, "relevance_score": pytest.approx(expected[at], abs=1e-5)} for at in order[:2]
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"documents": []}, "documents"),
        ({"documents": ["bus", {"image": "a.png"}]}, "documents.1: must be a string"),
        ({"documents": ["bus", ""]}, "documents.1: must not be empty"),
        ({"documents": ["bus"] * 99 + ["bus " * 300]}, "document 99 with the query has 305 tokens"),
        ({"query": "bus " * 1000, "documents": ["bus"] * 2000}, "4,000,000 characters"),
        ({"query": "\ud800"}, "query"),
        ({"top_n": -1}, "top_n"),
        ({"max_chunks_per_doc": 3}, "'max_chunks_per_doc' is not supported"),
        ({"model": "embed"}, "not a reranking model"),
    ],
)
def test_a_bad_rerank_is_refused_by_name(media, fields, words):
    answer = rerank(media, **fields)
    assert answer.status == 400 and words in answer.json()["error"]["message"]


def test_a_long_document_is_shortened_on_request(media):
    whole, cut = (
        rerank(media, documents=["bus " * count], truncate_prompt_tokens=-1).json() for count in (251, 300)
    )
    assert cut["usage"]["total_tokens"] == 256 and cut["results"][0]["document"] == {"text": "bus " * 300}
    assert cut["results"][0]["relevance_score"] == whole["results"][0]["relevance_score"]


def test_the_openai_client_transcribes(media, tiny_whisper):
    whisper, samples = ReferenceWhisper(tiny_whisper), decode_audio(CLIP, "it", 60)
    create = media.openai().audio.transcriptions.create
    assert create(model="transcribe", file=CLIP).text == whisper.text(samples)
    options = {"response_format": "text", "temperature": 0.0, "prompt": "", "stream": False}
    for language in ("de", "fr"):
        text = create(model="transcribe", file=("clip.mp3", CLIP), language=language, **options)
        assert text == whisper.text(samples, language=language) + "\n"
    assert media.metric("headway_requests_total", model="transcribe", outcome="ok") == 3
    verbose = create(model="transcribe", file=CLIP, language="de", response_format="verbose_json")
    assert (verbose.language, verbose.duration) == ("de", len(samples) / 16_000)
    assert "tokenizer" not in media.log


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"file": b"not audio"}, "cannot be decoded"),
        ({"file": b""}, "is empty"),
        ({"language": "xx"}, "no language with the code"),
        ({"prompt": "a bus"}, "'prompt' is not supported"),
        ({"temperature": 0.5}, "temperature"),
        ({"stream": True}, "'stream' is not supported"),
        ({"response_format": "srt"}, "response_format"),
        ({"timestamp_granularities": ["word"]}, "'timestamp_granularities' is not supported"),
        ({"model": "chat"}, "not a transcription model"),
    ],
)
def test_a_bad_transcription_is_refused_by_name(media, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        media.openai().audio.transcriptions.create(**{"model": "transcribe", "file": CLIP} | options)


def test_a_body_that_is_no_form_or_too_large_is_refused(media):
    route, form = "/v1/audio/transcriptions", "multipart/form-data; boundary=b"
    field = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\ntranscribe\r\n--b--\r\n'
    for body, content_type, words in [
        (b"{}", "application/json", "multipart/form-data"),
        (b"nonsense", "multipart/form-data", "boundary"),
        (b"--b\r\nnonsense\r\n\r\n", form, "not a valid form"),
        (field % b"model", form, "file: Field required"),
        (field % b"file", form, "must be an upload"),
    ]:
        answer = media.request(route, body, content_type=content_type)
        assert answer.status == 400 and words in answer.json()["error"]["message"]
    with pytest.raises(openai.APIStatusError, match="limit of 25 MB") as refusal:
        media.openai().audio.transcriptions.create(model="transcribe", file=bytes(MAX_AUDIO_BYTES + 1))
    assert refusal.value.status_code == 413


def test_the_example_embeds_reranks_and_answers(media):
    def answered():
        models = ("embed", "rerank", "chat")
        return np.array([media.metric("headway_requests_total", model=each, outcome="ok") for each in models])

    before = answered()
    command = [sys.executable, EXAMPLE, "--url", f"http://{media.http_address}/v1"]
    source, _, answer = subprocess.check_output(command, text=True).partition("\n")
    assert source.partition("): ")[2] in runpy.run_path(str(EXAMPLE))["NOTES"]
    assert answer.startswith("Answer: ")
    assert (answered() - before).tolist() == [1, 1, 1]
