"""Exports Whisper, and checks its spectrogram, logits and tokens against `transformers`.

It becomes three graphs: the encoder, and the two that `WhisperDecoder` drives.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from onnx import TensorProto
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.speech.audio import FFT_SAMPLES, HOP_SAMPLES, SAMPLE_RATE, log_mel
from control_plane.engine.speech.whisper import (
    CROSS_FILE,
    MEL_FILTERS_FILE,
    STEP_FILE,
    Options,
    WhisperDecoder,
    layer_names,
)
from control_plane.errors import BadInput, HeadwayError
from control_plane.export.checkpoint import Exported, load_weights, save_tokenizer
from control_plane.export.graph import MICROSOFT, GraphWriter
from control_plane.export.precision import require_same_logits
from control_plane.model_contract.manifest import ONNX_FILE, Precision, WhisperShape

# Features span about -1 to 1.
FEATURE_TOLERANCE = 1e-3
# English-only checkpoints have fewer, although their tokenizers list the languages too.
_MULTILINGUAL_VOCABULARY = 51_865
_CHECK_TOKENS = 12


def export_transcriber(source: Path, folder: Path, precision: Precision) -> Exported:
    tokenizer = save_tokenizer(source, folder)
    model = load_weights(transformers.WhisperForConditionalGeneration, source)
    config = model.config
    if config.activation_function != "gelu":
        raise BadInput(f"the activation '{config.activation_function}' is not supported: only gelu is")
    extractor = _feature_extractor(source, config)
    shape = _shape_of(model, tokenizer.get_vocab())
    _write_encoder(_Layers(folder / ONNX_FILE), model.model.encoder)
    _write_cross(_Layers(folder / CROSS_FILE), model.model.decoder, shape)
    _write_step(_Layers(folder / STEP_FILE), model, shape)
    np.save(folder / MEL_FILTERS_FILE, extractor.mel_filters.T)
    error = _check(model, extractor, shape, folder)
    check = f"the same tokens as transformers, and logits within {error:.1e}"
    return Exported(check, config.max_target_positions, {"whisper": shape})


def _feature_extractor(source: Path, config: Any) -> Any:
    if any(source.glob("*processor_config.json")):
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(source)
    else:
        extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins)
    found = extractor.sampling_rate, extractor.n_fft, extractor.hop_length, extractor.feature_size
    if found != (wanted := (SAMPLE_RATE, FFT_SAMPLES, HOP_SAMPLES, config.num_mel_bins)):
        raise BadInput(
            f"a sampling rate, FFT size, hop and mel bins of {found} are not supported: use {wanted}"
        )
    return extractor


def _shape_of(model: Any, vocabulary: dict[str, int]) -> WhisperShape:
    config = model.config

    def setting(name: str) -> Any:
        return getattr(model.generation_config, name, None)

    def ids(name: str) -> list[int]:
        written = [setting(name)] if isinstance(setting(name), int) else setting(name) or []
        return [token for token in written if 0 <= token < config.vocab_size]

    languages = setting("lang_to_id") or {}
    if setting("is_multilingual") is False:
        languages = {}
    elif not languages and config.vocab_size >= _MULTILINGUAL_VOCABULARY:
        # Many fine-tuned checkpoints predate generation configs.
        languages = {word: at for word, at in vocabulary.items() if re.fullmatch(r"<\|[a-z]{2,3}\|>", word)}
    language_ids = {word.strip("<|>"): at for word, at in languages.items()}
    language = str(setting("language")).strip("<|>").lower()
    language = TO_LANGUAGE_CODE.get(language, language)
    task = (setting("task_to_id") or {}).get("transcribe", vocabulary.get("<|transcribe|>"))
    prompt = [
        *(ids("decoder_start_token_id") or [config.decoder_start_token_id]),
        task if languages else None,
        setting("no_timestamps_token_id") or vocabulary.get("<|notimestamps|>"),
    ]
    return WhisperShape(
        config.decoder_layers,
        config.decoder_attention_heads,
        config.d_model // config.decoder_attention_heads,
        # The encoder's convolutions halve the frames.
        2 * config.max_source_positions * HOP_SAMPLES,
        [token for token in prompt if token is not None],
        language_ids,
        language if language in language_ids else None,
        ids("eos_token_id"),
        ids("suppress_tokens"),
        ids("begin_suppress_tokens"),
    )


def _check(model: Any, extractor: Any, shape: WhisperShape, folder: Path) -> float:
    """Takes two clips the whole way, the first leaving the batch early. Returns the largest logit error."""
    window = shape.window_samples
    noise = np.random.default_rng(0).normal(0, 0.02, window)
    sweep = (noise + 0.3 * np.sin(np.arange(window) ** 2 / window)).astype(np.float32)
    clips = [sweep, sweep[window // 2 :: 3]]
    features = np.stack([log_mel(clip, window, np.load(folder / MEL_FILTERS_FILE)) for clip in clips])
    wanted = extractor(
        clips, sampling_rate=SAMPLE_RATE, max_length=window, return_tensors="pt"
    ).input_features
    if not (error := np.abs(features - wanted.numpy()).max()) <= FEATURE_TOLERANCE:
        raise HeadwayError(f"the spectrogram differs from transformers by {error:.2g}")

    (states,) = open_session(folder / ONNX_FILE).run(None, {"input_features": features})
    decoder = WhisperDecoder(folder, shape)
    count = min(_CHECK_TOKENS, model.config.max_target_positions - shape.prompt_tokens)
    options = [Options(tokens, ignore_eos=True) for tokens in (1 + count // 2, count)]
    errors = []
    for row, tokens in enumerate(decoder.transcribe(states, options)):
        with torch.no_grad():
            result = model(
                input_features=wanted[row : row + 1], decoder_input_ids=torch.tensor([tokens[:-1]])
            )
        expected = result.logits[0].numpy()
        cache = decoder.start(states[row : row + 1])
        actual = np.concatenate([decoder.step(cache, [token], at) for at, token in enumerate(tokens[:-1])])
        errors.append(error := require_same_logits("speech model", actual - expected, expected))
        answer, choices = tokens[shape.prompt_tokens :], expected[shape.prompt_tokens - 1 :]
        choices[:, shape.suppressed_ids] = choices[0, shape.suppressed_first_ids] = -np.inf
        # Rounding may settle a near tie either way.
        if (choices.max(axis=1) - choices[range(len(answer)), answer]).max() > 2 * error + 1e-4:
            raise HeadwayError("the exported speech model chooses other tokens than transformers does")
    return max(errors)


class _Layers(GraphWriter):
    """Adds torch's modules to a graph."""

    def linear(self, source: str, layer: Any, *output: str) -> str:
        inputs = [source, self.parameter(layer.weight.T)]
        if layer.bias is None:
            return self.node("MatMul", inputs, output)
        return self.node("Add", [self.node("MatMul", inputs), self.parameter(layer.bias)], output)

    def norm(self, source: str, layer: Any, *output: str) -> str:
        inputs = [source, self.parameter(layer.weight), self.parameter(layer.bias)]
        return self.node("LayerNormalization", inputs, output, epsilon=layer.eps)

    def reshape(self, source: str, *dims: int) -> str:
        """A dimension of 0 stays as it is."""
        return self.node("Reshape", [source, self.integers(dims)])

    def add_feed_forward(self, residual: str, layer: Any) -> str:
        widened = self.node("Gelu", [self.linear(self.norm(residual, layer.final_layer_norm), layer.fc1)])
        return self.node("Add", [residual, self.linear(widened, layer.fc2)])

    def add_attention_of_one_token(
        self, residual: str, normed: str, attention: Any, keys: str, values: str
    ) -> str:
        query = self.reshape(self.linear(normed, attention.q_proj), 0, attention.num_heads, 1, -1)
        scores = self.node("FusedMatMul", [query, keys], domain=MICROSOFT, alpha=attention.scaling)
        attended = self.reshape(self.node("MatMul", [self.node("Softmax", [scores]), values]), 0, -1)
        return self.node("Add", [residual, self.linear(attended, attention.out_proj)])


def _write_encoder(graph: _Layers, encoder: Any) -> None:
    states = graph.input("input_features", TensorProto.FLOAT, ["rows", "mel_bins", "frames"])
    for layer in (encoder.conv1, encoder.conv2):
        inputs = [states, graph.parameter(layer.weight), graph.parameter(layer.bias)]
        states = graph.node(
            "Gelu", [graph.node("Conv", inputs, strides=layer.stride, pads=layer.padding * 2)]
        )
    states = graph.node("Transpose", [states], perm=[0, 2, 1])
    states = graph.node("Add", [states, graph.parameter(encoder.embed_positions.weight)])
    for layer in encoder.layers:
        attention, normed = layer.self_attn, graph.norm(states, layer.self_attn_layer_norm)
        # One operator, so that the scores of 1,500 positions by 1,500 are never all in memory.
        attended = graph.node(
            "MultiHeadAttention",
            [graph.linear(normed, part) for part in (attention.q_proj, attention.k_proj, attention.v_proj)],
            domain=MICROSOFT,
            num_heads=attention.num_heads,
        )
        states = graph.node("Add", [states, graph.linear(attended, attention.out_proj)])
        states = graph.add_feed_forward(states, layer)
    graph.norm(states, encoder.layer_norm, graph.output("hidden_states", ["rows", "positions", "width"]))
    graph.save()


def _cache_dims(shape: WhisperShape, positions: str) -> tuple[list[int | str], list[int | str]]:
    """Of keys, and of values."""
    heads, size = shape.heads, shape.head_size
    return ["rows", heads, size, positions], ["rows", heads, positions, size]


def _write_cross(graph: _Layers, decoder: Any, shape: WhisperShape) -> None:
    states = graph.input("hidden_states", TensorProto.FLOAT, ["rows", "heard", shape.heads * shape.head_size])
    for index, layer in enumerate(decoder.layers):
        for name, dims, projection, order in zip(
            layer_names("cross", index),
            _cache_dims(shape, "heard"),
            (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj),
            ([0, 2, 3, 1], [0, 2, 1, 3]),
            strict=True,
        ):
            by_head = graph.reshape(graph.linear(states, projection), 0, 0, shape.heads, shape.head_size)
            graph.node("Transpose", [by_head], [graph.output(name, dims)], perm=order)
    graph.save()


def _write_step(graph: _Layers, model: Any, shape: WhisperShape) -> None:
    decoder = model.model.decoder
    tokens = graph.input("input_ids", TensorProto.INT64, ["rows"])
    position = graph.input("position", TensorProto.INT64, [1])
    embedded = [
        graph.node("Gather", [graph.parameter(table.weight), indices])
        for table, indices in ((decoder.embed_tokens, tokens), (decoder.embed_positions, position))
    ]
    states = graph.node("Add", embedded)

    def declare(role: str, layer: int) -> list[str]:
        named = zip(layer_names(role, layer), _cache_dims(shape, role), strict=True)
        if role == "present":
            return [graph.output(name, dims) for name, dims in named]
        return [graph.input(name, TensorProto.FLOAT, dims) for name, dims in named]

    for index, layer in enumerate(decoder.layers):
        (past_keys, past_values), (keys, values) = declare("past", index), declare("present", index)
        attention, normed = layer.self_attn, graph.norm(states, layer.self_attn_layer_norm)
        key = graph.reshape(graph.linear(normed, attention.k_proj), 0, shape.heads, shape.head_size, 1)
        value = graph.reshape(graph.linear(normed, attention.v_proj), 0, shape.heads, 1, shape.head_size)
        graph.node("Concat", [past_keys, key], [keys], axis=3)
        graph.node("Concat", [past_values, value], [values], axis=2)
        states = graph.add_attention_of_one_token(states, normed, attention, keys, values)
        normed = graph.norm(states, layer.encoder_attn_layer_norm)
        states = graph.add_attention_of_one_token(
            states, normed, layer.encoder_attn, *declare("cross", index)
        )
        states = graph.add_feed_forward(states, layer)
    logits = graph.output("logits", ["rows", model.config.vocab_size])
    graph.linear(graph.norm(states, decoder.layer_norm), model.proj_out, logits)
    graph.save()
