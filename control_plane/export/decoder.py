"""Exports a language model, and checks the graph against `transformers`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from scipy.special import log_softmax

from control_plane.engine.runtimes.onnx import OnnxRuntime
from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.runtimes.protocol import Runtime, SequenceChunk
from control_plane.errors import BadInput, HeadwayError
from control_plane.export.checkpoint import Exported, load_weights, save_tokenizer
from control_plane.export.llama_graph import LlamaGraph, rotate
from control_plane.export.precision import require_same_logits, sample_text
from control_plane.model_contract.manifest import CHUNK_LANES, ONNX_FILE, DecoderShape, Precision

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
MAX_CONTEXT_TOKENS = 32_768
_CHECK_TOKENS = 48
# In nats a token. Rounding costs about 0.01, and a wrong graph several.
MAX_DIVERGENCE = 0.3
_SAMPLE_PIECE_TOKENS = 256


def refuse_unsupported(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        raise BadInput(
            f"the architecture '{config.model_type}' is not supported: use one of {', '.join(ARCHITECTURES)}"
        )
    if config.hidden_act != "silu":
        raise BadInput(f"the activation '{config.hidden_act}' is not supported: only silu is")
    if _head_size(config) % 16:
        raise BadInput(
            f"heads of size {_head_size(config)} are not supported: ONNX Runtime needs a multiple of 16"
        )
    if config.rope_parameters.get("rope_type") == "longrope":
        raise BadInput("'longrope' position scaling is not supported, because it changes with the length")
    if getattr(config, "quantization_config", None):
        raise BadInput("quantized checkpoints are not supported: export the original weights")


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def export_decoder(source: Path, folder: Path, precision: Precision) -> Exported:
    tokenizer = save_tokenizer(source, folder)
    model = load_weights(transformers.AutoModelForCausalLM, source)
    config = model.config
    eos = model.generation_config.eos_token_id
    eos_ids = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id} - {None}
    shape = DecoderShape(
        config.num_hidden_layers,
        config.num_key_value_heads,
        _head_size(config),
        config.vocab_size,
        CHUNK_LANES,
        sorted(eos_ids),
        2 if precision == "fp16" else 4,
    )
    max_tokens = min(config.max_position_embeddings, MAX_CONTEXT_TOKENS)
    if precision != "fp32":
        ids = tokenizer(sample_text()).input_ids
        length = min(_SAMPLE_PIECE_TOKENS, max_tokens, len(ids))
        sequences = np.reshape(ids[: min(len(ids) // length, 3) * length], (-1, length))
    else:
        sequences = np.random.default_rng(0).integers(
            config.vocab_size, size=(3, min(_CHECK_TOKENS, max_tokens))
        )
    with torch.no_grad():
        expected = model(torch.from_numpy(sequences)).logits.numpy()
    if precision == "int8":
        rotate(model)
    LlamaGraph(model, shape, max_tokens, folder / ONNX_FILE, int8=precision == "int8").write()
    del model
    runtime = OnnxRuntime(open_session(folder / ONNX_FILE), shape, *sequences.shape)
    check = (_exactness if precision == "fp32" else _loss)(runtime, sequences.tolist(), expected)
    return Exported(check, max_tokens, {"decoder": shape})


def _loss(runtime: Runtime, sequences: list[list[int]], expected: NDArray[np.float32]) -> str:
    rises, divergences, agreements = [], [], []
    for position, following in enumerate(np.array(sequences).T[1:]):
        decodes = [SequenceChunk(row, [ids[position]], position, True) for row, ids in enumerate(sequences)]
        ours, theirs = log_softmax([runtime.run(decodes, []), expected[:, position]], axis=-1)
        rises.append((theirs - ours)[range(len(sequences)), following])
        divergences.append((np.exp(theirs) * (theirs - ours)).sum(axis=1))
        agreements.append(ours.argmax(axis=1) == theirs.argmax(axis=1))
    loss = (
        f"perplexity {np.exp(np.mean(rises)) - 1:+.1%} against fp32 on {np.size(rises)} tokens of English, "
        f"and the same likeliest token for {np.mean(agreements):.0%} of them"
    )
    if not np.mean(divergences) <= MAX_DIVERGENCE:
        raise HeadwayError(f"this precision loses too much ({loss}): export it in fp32")
    return loss


def _exactness(runtime: Runtime, sequences: list[list[int]], expected: NDArray[np.float32]) -> str:
    """Runs every kind of step: chunks alone, chunks beside a decode, and decodes around an idle slot."""
    third = len(sequences[0]) // 3
    steps: list[tuple[list[int], list[tuple[int, int]]]] = [
        ([], [(0, third), (1, third), (2, third)]),
        ([0], [(1, third), (2, third)]),
        *[([0, 2], [])] * (third // 2),
        *[([0, 1, 2], [])] * (third // 2),
    ]
    positions = [0] * len(sequences)
    errors = []

    def advance(row: int, count: int) -> SequenceChunk:
        start, positions[row] = positions[row], positions[row] + count
        return SequenceChunk(row, sequences[row][start : start + count], start, True)

    for decodes, chunks in steps:
        logits = runtime.run([advance(row, 1) for row in decodes], [advance(*chunk) for chunk in chunks])
        rows = decodes + [row for row, _ in chunks]
        errors.append(np.abs(logits - expected[rows, [positions[row] - 1 for row in rows]]).max())
    return f"logits within {require_same_logits('decoder', errors, expected):.1e} of transformers"
