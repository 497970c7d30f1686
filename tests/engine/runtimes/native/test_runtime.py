"""Every kernel that this CPU can run, against `transformers` and ONNX Runtime."""

import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import transformers

from control_plane import native_build
from control_plane.engine.llm.engine import LlmEngine
from control_plane.engine.runtimes.native.library import Format
from control_plane.engine.runtimes.onnx import OnnxRuntime
from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.runtimes.protocol import Draw, SequenceChunk
from control_plane.engine.runtimes.sampling import choose
from control_plane.errors import BadInput, HeadwayError
from control_plane.export import worker
from control_plane.model_contract.manifest import ONNX_FILE, Manifest
from tests.support.checkpoints import save_llama
from tests.support.native import SEQUENCES, logits_by_place, open_native

KERNELS = native_build.runnable_kernels()
ODD = {"hidden_size": 72, "intermediate_size": 101, "vocab_size": 419, "head_dim": 48}
# What the checkpoint holds, and its config.
MODELS = {
    "llama": (torch.float32, {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, **ODD}),
    "mistral": (
        torch.float16,
        {"architecture": transformers.MistralForCausalLM, "sliding_window": 21, "head_dim": 80},
    ),
    "qwen2": (
        torch.bfloat16,
        {
            "architecture": transformers.Qwen2ForCausalLM,
            "hidden_size": 224,
            "num_attention_heads": 14,
            "num_key_value_heads": 1,
            "initializer_range": 0.1,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 40,
            "max_window_layers": 1,
        },
    ),
    "qwen3": (
        torch.bfloat16,
        {"architecture": transformers.Qwen3ForCausalLM, **ODD, "intermediate_size": 200},
    ),
}
EXPORTS = [(name, precision) for name in MODELS for precision in ("fp32", "int8")] + [("qwen3", "fp16")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (dtype, config) in MODELS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(save_llama(root / name, **config))
        model.to(dtype).save_pretrained(root / name)
    for name, precision in EXPORTS:
        (root / name / precision).mkdir()
        worker.export(str(root / name), root / name / precision, None, precision)
    return root


def errors(models, name, runtime):
    """As shares of the largest logit."""
    model = transformers.AutoModelForCausalLM.from_pretrained(models / name, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor(SEQUENCES)).logits.numpy()
    found = logits_by_place(runtime, 0)
    return np.abs([logits - expected[place] for place, logits in found.items()]) / np.abs(expected).max()


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("name", MODELS)
def test_exact_logits_are_those_of_transformers_from_weights_no_wider_than_the_checkpoints(
    models, name, kernels
):
    runtime = open_native(models / name / "fp32", kernels)
    assert errors(models, name, runtime).max() < 2e-5
    formats = {torch.float32: Format.FP32, torch.float16: Format.FP16, torch.bfloat16: Format.BF16}
    assert runtime.packed.model.head.format == formats[MODELS[name][0]]


@pytest.mark.parametrize(("name", "precision"), [each for each in EXPORTS if each[1] != "fp32"])
def test_a_lower_precision_errs_no_more_than_on_onnx_runtime(models, name, precision):
    folder = models / name / precision
    reference = OnnxRuntime(open_session(folder / ONNX_FILE), Manifest.read(folder).decoder, 3, 83)
    allowed = 1.1 * errors(models, name, reference).mean()
    assert max(errors(models, name, open_native(folder, each)).mean() for each in KERNELS) < allowed


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("name", "precision"), EXPORTS)
def test_logits_are_the_same_bits_whatever_the_batch_the_chunks_and_the_threads(
    models, name, precision, kernels
):
    alone = open_native(models / name / precision, kernels, threads=1)
    expected = {
        (row, position): alone.run([SequenceChunk(row, [token], position, True)], [])[0].copy()
        for row, tokens in enumerate(SEQUENCES)
        for position, token in enumerate(tokens)
    }
    # Each pass meets the pages that the one before it left dirty.
    crowded = open_native(models / name / precision, kernels, threads=5)
    for seed in range(3):
        found = logits_by_place(crowded, seed)
        assert np.array_equal(list(found.values()), [expected[place] for place in found])
    assert crowded.pool.used_pages == 0


def test_a_step_longer_than_the_buffers_gives_the_same_bits(models):
    runtime = open_native(models / "qwen2/fp32", context_tokens=700)
    prompts = np.random.default_rng(1).integers(2, 250, (3, 700)).tolist()
    chunks = [SequenceChunk(row, prompt, 0, row != 1) for row, prompt in enumerate(prompts)]
    together = runtime.run([], chunks).copy()
    for row in range(3):
        runtime.release(row)
    found = logits_by_place(runtime, 0, prompts)
    assert np.array_equal(together, [found[0, 699], found[2, 699]])


@pytest.mark.parametrize("kernels", KERNELS)
def test_sampling_chooses_what_the_reference_does(models, kernels):
    runtime, random = open_native(models / "llama/fp32", kernels), np.random.default_rng(0)
    logits = runtime.run([SequenceChunk(row, [row], 0, True) for row in range(20)], [])
    for _ in range(50):
        # With ties, and tokens that are ruled out.
        logits[:] = np.where(
            random.random(logits.shape) < 0.1, -np.inf, random.normal(-20, 3, logits.shape).round(1)
        )
        options = [0, 1e-5, 0.3, 1, 100], [0, -1, 2, 40, 419, 2**31], [1, 1, 1e-9, 0.53, 0.95]
        draws = [Draw(*(random.choice(each).item() for each in options), random.random()) for _ in logits]
        assert runtime.sample(draws) == list(map(choose, logits, draws))
    logits[:] = np.nan
    assert all(0 <= token < 419 for token in runtime.sample([Draw(), Draw(1, 5, 0.5, 0.999)]))


def test_address_sanitizer_finds_nothing(models, tmp_path):
    native_build.build(tmp_path, ["-O0", "-fsanitize=address"])
    sanitizer = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    folders = [models / name / precision for name, precision in EXPORTS]
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.native", tmp_path, *folders],
        env=os.environ | {"LD_PRELOAD": sanitizer, "ASAN_OPTIONS": "detect_leaks=0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[:3000]
    assert len(done.stdout.splitlines()) == len(KERNELS) * len(folders)


def test_without_the_library_onnx_runtime_serves_and_the_log_says_why(models, monkeypatch):
    monkeypatch.setattr(native_build, "_sources_digest", lambda: "changed")
    warnings = []
    assert LlmEngine(models / "llama/fp32", {}, warn=warnings.append).limits.max_chunks == 3
    assert "install a C compiler" in warnings[0]
    with pytest.raises(BadInput, match="runtime is 'native', but the LLM's native step is not built"):
        LlmEngine(models / "llama/fp32", {"runtime": "native"})


def test_a_graph_that_was_changed_is_left_to_onnx_runtime(models, tmp_path):
    folder = shutil.copytree(models / "llama/fp32", tmp_path / "changed")
    model = onnx.load(folder / ONNX_FILE, load_external_data=False)
    model.graph.node[-1].op_type = "Tanh"
    (folder / ONNX_FILE).write_bytes(model.SerializeToString())
    warnings = []
    assert LlmEngine(folder, {}, warn=warnings.append).limits.max_chunks == 3
    assert "not a graph that Headway exported" in warnings[0]


def test_weights_that_are_cut_short_are_named(models, tmp_path):
    folder = shutil.copytree(models / "llama/fp32", tmp_path / "short")
    os.truncate(folder / f"{ONNX_FILE}.data", 2_000_000)
    with pytest.raises(HeadwayError, match=r"model\.onnx\.data is cut short"):
        LlmEngine(folder, {})
