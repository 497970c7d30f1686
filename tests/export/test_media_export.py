"""Exports of rerankers, speech models and image classifiers. Their answers are tested in the engine."""

import json
import shutil

import numpy as np
import pytest
import transformers

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.speech.audio import log_mel
from control_plane.engine.speech.whisper import MEL_FILTERS_FILE, STEP_FILE, Options, WhisperDecoder
from control_plane.errors import BadInput, HeadwayError
from control_plane.export import transcriber, worker
from control_plane.export.checkpoint import fingerprint
from control_plane.export.encoders import image_size
from control_plane.model_contract.manifest import ONNX_FILE, Manifest
from control_plane.triton.configs import Engine
from control_plane.triton.repository import Repository
from tests.support.audio import noise
from tests.support.checkpoints import ReferenceWhisper, export_here, save_bert, save_resnet, save_whisper


def test_rerank_and_transcribe_wait_for_their_first_use(tiny_repository, media_repository):
    assert tiny_repository.ready_models(print) == ["chat", "embed", "embed_encoder"]
    assert tiny_repository.default_models() == ["chat", "embed"]
    assert media_repository.ready_models(print) == media_repository.models()


@pytest.mark.parametrize("engine", [Engine.RERANKER, Engine.TRANSCRIBER])
def test_a_new_model_gets_an_encoder_of_its_own(tmp_path, engine):
    repository = Repository(tmp_path)
    repository.add_model("mine", engine, "some/checkpoint")
    assert repository.with_dependencies(["mine"]) == ["mine_encoder", "mine"]
    assert repository.owner("mine_encoder") == "mine" and repository.needs_export("mine")
    assert repository.weights_folder("mine") == tmp_path / "mine_encoder/1"


def test_another_kind_or_shape_cannot_replace_a_model(media_repository, tiny_whisper, tmp_path):
    with pytest.raises(BadInput, match="is a speech model, but the model it would replace is a reranker"):
        worker.export(str(tiny_whisper), tmp_path, "reranker")
    shutil.copytree(media_repository.root / "resnet", tmp_path / "models/resnet")
    repository = Repository(tmp_path / "models")
    with pytest.raises(BadInput, match=r"-> \[2\], but those of 'resnet' are \[3, 32, 24\] -> \[5\]"):
        export_here(repository, "resnet", save_resnet(tmp_path / "two", ("bus", "tram")))
    assert fingerprint(repository.weights_folder("resnet")) == media_repository.manifest("resnet").fingerprint


def test_a_text_classifier_is_not_taken_for_a_reranker(tmp_path):
    checkpoint = save_bert(tmp_path / "in", transformers.BertForSequenceClassification, num_labels=3)
    with pytest.raises(BadInput, match="with 3 labels is not supported"):
        worker.export(str(checkpoint), tmp_path, None)


def test_a_reranker_without_token_types_passes_the_check(tmp_path):
    checkpoint = save_bert(tmp_path / "in", transformers.DistilBertForSequenceClassification, num_labels=1)
    assert "scores within" in worker.export(str(checkpoint), tmp_path, None)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"size": 224, "crop_pct": 0.875}, (224, 224)),
        ({"size": {"shortest_edge": 384}}, (384, 384)),
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 200, "width": 100}}, (200, 100)),
        ({"size": 256, "crop_size": 224, "do_center_crop": False}, (256, 256)),
        ({}, (48, 48)),
    ],
)
def test_the_image_size_is_the_one_that_preprocessing_ends_with(tmp_path, settings, expected):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert image_size(tmp_path, transformers.ViTConfig(image_size=48)) == expected


def test_an_english_only_whisper_equals_transformers(tmp_path):
    checkpoint = save_whisper(tmp_path / "in", multilingual=False, window_s=2)
    worker.export(str(checkpoint), tmp_path, None)
    manifest, samples = Manifest.read(tmp_path), noise(1)
    shape = manifest.whisper
    features = log_mel(samples, shape.window_samples, np.load(tmp_path / MEL_FILTERS_FILE))
    (states,) = open_session(tmp_path / ONNX_FILE).run(None, {"input_features": features[None]})
    options = Options.read({"language": "en"}, shape, manifest.max_tokens)
    (tokens,) = WhisperDecoder(tmp_path, shape).transcribe(states, [options])
    assert tokens[2:] == ReferenceWhisper(checkpoint).ids(samples)
    for written in ({"language": "de"}, {"max_tokens": 63}, {"max_tokens": "3"}, {"ignore_eos": 1}):
        with pytest.raises(BadInput, match=next(iter(written))):
            Options.read(written, shape, manifest.max_tokens)

    (tmp_path / f"{STEP_FILE}.data").write_bytes(b"other weights")
    assert fingerprint(tmp_path) != manifest.fingerprint


def test_a_speech_model_that_differs_from_transformers_is_refused(tiny_whisper, tmp_path, monkeypatch):
    monkeypatch.setattr(
        transcriber._Layers,
        "parameter",
        lambda self, t: self.weight(np.float32(1.01) * t.detach().numpy()),
    )
    with pytest.raises(HeadwayError, match="differs from transformers"):
        worker.export(str(tiny_whisper), tmp_path, None)


def test_a_text_models_manifest_is_read_and_written_without_the_other_kinds_keys(tmp_path):
    fields = {"kind": "encoder", "checkpoint": "c", "precision": "fp32", "max_tokens": 9, "fingerprint": "f"}
    written = {"format": 1, **fields, "decoder": None}
    (tmp_path / "export.json").write_text(json.dumps(written))
    assert Manifest.read(tmp_path) == Manifest(**fields)
    Manifest(**fields).write(tmp_path)
    assert json.loads((tmp_path / "export.json").read_text()) == written
