"""Every path that needs a GPU. `make test-gpu` runs them, and fails if there is none."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import transformers

from control_plane.engine.runtimes.onnx import OnnxRuntime
from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.runtimes.protocol import SequenceChunk
from control_plane.gpus import affordable_gpu_bytes, gpus, has_cuda
from control_plane.model_contract.manifest import ONNX_FILE
from control_plane.triton.configs import read_config
from control_plane.triton.plans import PlanRecord, tensorrt_version
from control_plane.triton.repository import Repository, lay_out_bundled
from tests.support.audio import audio_file, tone
from tests.support.checkpoints import (
    export_here,
    reference_embeddings,
    reference_logits,
    reference_scores,
    save_llama,
)
from tests.support.clients import generate, generate_together, greedy, tensor
from tests.support.commands import headway
from tests.support.gateway import serving

pytestmark = pytest.mark.gpu
TEXTS = ["a bus", "the gap between two buses is a headway", "riders are later"]


def require(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("HEADWAY_TEST_GPU") else pytest.skip)(f"it needs {what}")


@pytest.fixture(scope="module", autouse=True)
def needs_cuda():
    require(gpus(), "an NVIDIA GPU")
    require(has_cuda(), "onnxruntime-gpu")


@pytest.fixture(scope="module")
def half(media_repository, tiny_llama, tmp_path_factory):
    repository = Repository(shutil.copytree(media_repository.root, tmp_path_factory.mktemp("gpu") / "models"))
    export_here(repository, "chat", tiny_llama, "fp16")
    return repository


def assert_encoders_answer_rightly(gateway, tiny_bert, tiny_reranker, tiny_resnet):
    vectors = [each.embedding for each in gateway.openai().embeddings.create(model="embed", input=TEXTS).data]
    np.testing.assert_allclose(vectors, reference_embeddings(tiny_bert, TEXTS), atol=0.01)
    ranked = gateway.request("/v1/rerank", {"model": "rerank", "query": "bus", "documents": TEXTS}).json()[
        "results"
    ]
    scores = reference_scores(tiny_reranker, [("bus", each) for each in TEXTS])
    assert [each["index"] for each in ranked] == np.argsort(scores)[::-1].tolist()
    client = gateway.grpc()
    dims = client.get_model_config("resnet").config.input[0].dims
    images = np.random.default_rng(0).standard_normal((5, *dims), np.float32)
    expected = reference_logits(tiny_resnet, images)
    logits = client.infer("resnet", [tensor("pixel_values", images)]).as_numpy("logits")
    np.testing.assert_allclose(logits, expected, atol=0.03 * np.abs(expected).max())
    assert (
        gateway.openai()
        .audio.transcriptions.create(model="transcribe", file=("a.wav", audio_file(tone(1))))
        .text
    )


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        (transformers.LlamaForCausalLM, {}),
        (transformers.MistralForCausalLM, {"sliding_window": 24, "head_dim": 64}),
        (transformers.Qwen3ForCausalLM, {"head_dim": 128}),
    ],
    ids=["llama", "mistral with a window", "qwen3"],
)
def test_every_kind_of_step_matches_the_cpu_with_the_kv_pool_on_the_gpu(architecture, settings, tmp_path):
    lay_out_bundled(tmp_path / "models")
    repository = Repository(tmp_path / "models")
    checkpoint = save_llama(tmp_path / "checkpoint", architecture=architecture, **settings)
    export_here(repository, "chat", checkpoint, "fp16")
    path, shape = repository.weights_folder("chat") / ONNX_FILE, repository.manifest("chat").decoder
    runners = [OnnxRuntime(open_session(path, gpu=each), shape, 4, 128, each) for each in (None, 0)]
    tokens, done = np.random.default_rng(0).integers(shape.vocabulary, size=(4, 100)).tolist(), [0] * 4

    def feed(row, count, wants_logits=True):
        done[row] += count
        return SequenceChunk(row, tokens[row][done[row] - count : done[row]], done[row] - count, wants_logits)

    def kv_of(runtime, row, count):
        blocks = [runtime.save_block(row, index) for index in range(count // 16 + 1)]
        return np.concatenate(blocks, axis=2)[:, :, :count]

    for decodes, chunks in [
        ([], [(0, 20, False)]),
        ([], [(0, 17), (1, 33), (2, 1)]),
        ([0, 2], [(3, 40), (1, 5)]),
        *[([0, 3], [])] * 3,
        *[([0, 1, 2, 3], [])] * 3,
        ([1], []),
    ]:
        cached = {row: kv_of(runners[1], row, count) for row, count in enumerate(done) if count}
        feeds = [feed(row, 1) for row in decodes], [feed(*chunk) for chunk in chunks]
        on_cpu, on_gpu = (runner.run(*feeds) for runner in runners)
        np.testing.assert_allclose(on_gpu, on_cpu, atol=0.03 * np.abs(on_cpu).max(initial=0))
        # An idle lane, and a gap among the decodes, point at slots that others hold.
        for row, values in cached.items():
            assert np.array_equal(kv_of(runners[1], row, values.shape[2]), values)
    on_cpu, on_gpu = (runner.save_block(3, 1) for runner in runners)
    np.testing.assert_allclose(on_gpu, on_cpu, atol=0.03 * np.abs(on_cpu).max())
    runners[1].restore_blocks(1, [on_gpu] * 2)
    assert np.array_equal(runners[1].save_block(1, 1), on_gpu)


def test_a_kv_pool_takes_the_gpus_memory(half):
    shape = replace(half.manifest("chat").decoder, layers=32)
    session = open_session(half.weights_folder("chat") / ONNX_FILE, gpu=0)
    before = affordable_gpu_bytes(0, 0)
    runner = OnnxRuntime(session, shape, 16, 4096, 0)
    assert runner and before - affordable_gpu_bytes(0, 0) >= 16 * 4096 * shape.kv_bytes_per_token


def test_serve_puts_each_model_on_the_gpu(half, tmp_path, tiny_bert, tiny_reranker, tiny_resnet):
    with serving(tmp_path, "--repository", half.root) as gateway:
        assert "chat: python on GPU" in gateway.log
        assert "embed_encoder: onnxruntime on GPU" in gateway.log
        assert_encoders_answer_rightly(gateway, tiny_bert, tiny_reranker, tiny_resnet)
        prompt = list(range(5, 75))
        first, again = (
            generate(gateway.grpc_address, prompt, greedy(6), return_num_cached_tokens=True) for _ in range(2)
        )
        assert (again.last.as_numpy("num_cached_tokens")[0], again.ids) == (64, first.ids)
        crowd = generate_together(gateway.grpc_address, [(prompt[each:], greedy(20)) for each in range(40)])
        assert {(each.error, len(each.ids)) for each in crowd} == {(None, 20)}


def test_a_tune_reports_the_gpu_and_keeps_the_model_there(half):
    result = headway(
        "tune", "--sla=chat", "--model=resnet", "--budget=60s", "--json", "--repository", half.root
    )
    assert result.returncode == 0, result.stderr
    (tuned,) = json.loads(result.stdout)["models"]
    assert 0 < tuned["gpu"]["memory_used_bytes"] < tuned["gpu"]["memory_total_bytes"]
    assert 0 <= tuned["gpu"]["utilization"] <= 1
    assert "Utilization, on average" in (half.root / "resnet/reports/chat.html").read_text()
    (group,) = read_config(half.tuned_path("resnet", "chat")).instance_group
    assert group.kind == group.KIND_GPU


@pytest.mark.timeout(1200)
def test_plans_are_built_checked_served_and_rebuilt_for_another_gpu(
    half, tmp_path, tiny_bert, tiny_reranker, tiny_resnet
):
    require(tensorrt_version(), "TensorRT")
    root = shutil.copytree(half.root, tmp_path / "models")
    built = headway("export", "--target=tensorrt", "--repository", root)
    assert built.returncode == 0, built.stderr
    assert built.stderr.count("the plan is within") == 3
    assert headway("export", "--target=tensorrt", "--repository", root).stderr.count("up to date") == 3
    record = PlanRecord.read(folder := root / "embed_encoder/1")
    replace(record, built_for=record.built_for | {"the GPU": "another"}).write(folder)
    with serving(tmp_path, "--repository", root) as gateway:
        assert "its plan is stale, since the GPU was another" in gateway.log
        assert gateway.log.count("tensorrt on GPU") == 3
        assert_encoders_answer_rightly(gateway, tiny_bert, tiny_reranker, tiny_resnet)
    assert PlanRecord.read(folder) == record


@pytest.mark.checkpoints
@pytest.mark.timeout(1800)
def test_vllm_serves_a_generated_folder_with_priority(tmp_path):
    if not os.path.isdir("/opt/tritonserver/backends/vllm"):  # noqa: PTH112
        pytest.skip("it needs NGC's vllm-python-py3 image")
    checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert (
        headway(
            "export", checkpoint, "--name=large", "--target=vllm", "--repository", tmp_path / "models"
        ).returncode
        == 0
    )
    with serving(tmp_path, "--repository", tmp_path / "models") as gateway:
        for tier, limit in (("priority", {"max_tokens": 8}), ("flex", {})):
            messages = [{"role": "user", "content": "Hi"}]
            answer = gateway.openai().chat.completions.create(
                model="large", messages=messages, service_tier=tier, **limit
            )
            assert answer.choices[0].message.content
