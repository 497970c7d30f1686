import json

import numpy as np
import pytest
import torch
import transformers

from control_plane.engine.runtimes.onnx import OnnxRuntime
from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.runtimes.protocol import SequenceChunk
from control_plane.errors import BadInput, HeadwayError
from control_plane.export import precision, worker
from control_plane.export.llama_graph import rotate
from control_plane.model_contract.manifest import ONNX_FILE, Manifest
from control_plane.triton.server.process import TritonServer
from tests.support.checkpoints import reference_embeddings, save_llama
from tests.support.clients import generate, generate_together, greedy, text_tensor
from tests.support.commands import headway


@pytest.mark.parametrize(
    "variant",
    [
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
        {"architecture": transformers.Qwen3ForCausalLM, "head_dim": 32},
    ],
)
def test_a_rotated_model_has_the_same_logits(tmp_path, variant):
    model = transformers.AutoModelForCausalLM.from_pretrained(save_llama(tmp_path, **variant))
    ids = torch.arange(5, 40)[None]
    before = model(ids).logits
    rotate(model)
    assert torch.allclose(model(ids).logits, before, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 2, 101, 960])
def test_weights_are_finer_than_7_bits_and_no_two_products_overflow_16(rows):
    weight = np.random.default_rng(rows).normal(size=(rows, 500)).astype(np.float32)
    weight[:, :3] = 0, 1, -1
    levels, scales = precision.quantize_columns(weight)
    assert (np.abs(levels * scales - weight) <= 0.501 * scales).all()
    for sign in (1, -1):
        worst = 255 * np.add.reduceat((sign * levels.astype(int)).clip(min=0), range(0, rows, 2))
        assert worst.max() < 2**15
    assert scales.mean() < 0.75 * np.abs(weight).max(axis=0).mean() / 63


def test_logits_are_the_same_bits_whatever_the_batch_mates_and_the_chunks(tiny_llama, tmp_path):
    assert "perplexity" in worker.export(str(tiny_llama), tmp_path, None, "int8")
    session, shape = open_session(tmp_path / ONNX_FILE), Manifest.read(tmp_path).decoder
    prompt, mate = np.random.default_rng(0).integers(2, 300, (2, 90)).tolist()

    def logits(cuts, crowded):
        runner = OnnxRuntime(session, shape, 3, 200)
        for step, (start, end) in enumerate(zip([0, *cuts], [*cuts, 90], strict=True)):
            mates = [SequenceChunk("mate", mate[9 * step : 9 * step + 9], 9 * step, False)] * crowded
            rows = [runner.run([], [*mates, SequenceChunk("own", prompt[start:end], start, True)])[0].copy()]
        decodes = [
            SequenceChunk("own", [7], 90, True),
            *[SequenceChunk("mate", [9], 9 * step + 9, True)] * crowded,
        ]
        return [*rows, runner.run(decodes, [])[0].copy()]

    assert np.array_equal(logits([], False), logits([13, 50, 77], True))


def test_the_command_converts_the_models_and_triton_serves_them(own_repository, tiny_bert, tmp_path):
    result = headway(
        "export", "--precision", "int8", "--model", "chat", "--model", "embed", "--json", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert [each["precision"] for each in json.loads(result.stdout)["models"]] == ["int8", "int8"]
    assert "perplexity" in result.stderr and "cosine to fp32" in result.stderr
    texts = ["the bus", "riders who come late wait for the next one", "a long gap"]
    with TritonServer(own_repository.root) as server:
        for model in ("chat", "embed_encoder", "embed"):
            server.load(model)
        together = server.client.infer("embed", [text_tensor(texts)]).as_numpy("embedding")
        alone = server.client.infer("embed", [text_tensor(texts[:1])]).as_numpy("embedding")
        answers = generate_together(server.grpc_address, [(text, greedy(30)) for text in texts])
        assert [each.ids for each in answers] == [
            generate(server.grpc_address, t, greedy(30)).ids for t in texts
        ]
    assert np.allclose(together[0], alone[0], atol=1e-6)
    assert (together * reference_embeddings(tiny_bert, texts)).sum(axis=1).min() > 0.995


def test_a_reranker_takes_int8_and_an_image_classifier_does_not(tiny_reranker, tiny_resnet, tmp_path):
    assert "differ from fp32" in worker.export(str(tiny_reranker), tmp_path, None, "int8")
    with pytest.raises(BadInput, match="it is an image classifier"):
        worker.export(str(tiny_resnet), tmp_path, None, "int8")


def test_too_great_a_loss_is_refused(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(precision, "_WEIGHT_LEVELS", 1)
    with pytest.raises(HeadwayError, match="loses too much"):
        worker.export(str(tiny_llama), tmp_path, None, "int8")
