"""Exports a Whisper checkpoint, and checks its spectrogram, logits and tokens against `transformers`."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.engine.speech.audio import FFT_SAMPLES, HOP_SAMPLES, SAMPLE_RATE, log_mel
from control_plane.engine.speech.whisper import MEL_FILTERS_FILE, Options, WhisperDecoder
from control_plane.errors import BadInput, HeadwayError
from control_plane.export.checkpoint import fingerprint, load_weights, save_tokenizer
from control_plane.export.decoder import LOGIT_TOLERANCE
from control_plane.export.whisper_graphs import write_whisper
from control_plane.model_contract.manifest import ONNX_FILE, Manifest, WhisperShape

# Features span about -1 to 1.
FEATURE_TOLERANCE = 1e-3
# English-only checkpoints have fewer, although their tokenizers list the languages too.
_MULTILINGUAL_VOCABULARY = 51_865
_CHECK_TOKENS = 12


def export_transcriber(checkpoint: str, source: Path, folder: Path) -> str:
    """Writes the model into `folder`, and says how well it matched."""
    tokenizer = save_tokenizer(source, folder)
    model = load_weights(transformers.WhisperForConditionalGeneration, source)
    config = model.config
    if config.activation_function != "gelu":
        raise BadInput(f"the activation '{config.activation_function}' is not supported: only gelu is")
    extractor = _feature_extractor(source, config)
    shape = _shape_of(model, tokenizer.get_vocab())
    write_whisper(model, shape, folder)
    np.save(folder / MEL_FILTERS_FILE, extractor.mel_filters.T)
    error = _check(model, extractor, shape, folder)
    max_tokens = config.max_target_positions
    Manifest("transcriber", checkpoint, "fp32", max_tokens, fingerprint(folder), whisper=shape).write(folder)
    return f"the same tokens as transformers, and logits within {error:.1e}"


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
        return [each for each in written if 0 <= each < config.vocab_size]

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
        errors.append(error := float(np.abs(actual - expected).max()))
        if not error <= LOGIT_TOLERANCE * np.abs(expected).max():
            raise HeadwayError(
                f"the exported speech model differs from transformers by {error:.2g} in a logit"
            )
        answer, choices = tokens[shape.prompt_tokens :], expected[shape.prompt_tokens - 1 :]
        choices[:, shape.suppressed_ids] = choices[0, shape.suppressed_first_ids] = -np.inf
        # Rounding may settle a near tie either way.
        if (choices.max(axis=1) - choices[range(len(answer)), answer]).max() > 2 * error + 1e-4:
            raise HeadwayError("the exported speech model chooses other tokens than transformers does")
    return max(errors)
