"""`transcribe` as Triton sees it: decodes a batch of audio files, and runs their chunks together."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer

from control_plane.engine.speech.audio import SAMPLE_RATE, Samples, cut_at_pauses, decode_audio, log_mel
from control_plane.engine.speech.whisper import MEL_FILTERS_FILE, Options, WhisperDecoder
from control_plane.engine.triton_models.backend import (
    EncoderClient,
    LoadedModel,
    error_response,
    input_array,
    row_name,
)
from control_plane.errors import BadInput, HeadwayError
from control_plane.model_contract.manifest import TOKENIZER_FILE, Manifest
from control_plane.model_contract.parameters import thread_count, whole_number

# Whisper now and then writes one although it is told not to, and its tokenizer takes them for text.
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


@dataclass
class _Job:
    request: Any
    # One of each for each row.
    texts: list[str] = field(default_factory=list)
    languages: dict[int, str] = field(default_factory=dict)
    durations_s: list[float] = field(default_factory=list)
    error: Exception | None = None


@dataclass(frozen=True)
class _Chunk:
    job: _Job
    row: int
    samples: Samples
    options: Options


class TranscribeModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        model = LoadedModel(arguments)
        self._encoder = EncoderClient(model, 8)
        self._max_audio_s = whole_number(model.parameters, "max_audio_seconds", 1800, 1, 86_400)
        folder = self._encoder.folder
        manifest = Manifest.read(folder)
        if manifest.whisper is None:
            raise HeadwayError(f"{folder} does not hold a speech model: run 'headway export'")
        self._shape, self._context_tokens = manifest.whisper, manifest.max_tokens
        self._languages = {token: code for code, token in self._shape.language_ids.items()}
        # A stored config may name only the text.
        self._outputs = {output["name"] for output in model.config["output"]}
        self._filters = np.load(folder / MEL_FILTERS_FILE)
        self._tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self._decoder = WhisperDecoder(folder, self._shape, thread_count(model.parameters))

    def execute(self, requests: list[Any]) -> list[Any]:
        jobs = [_Job(request) for request in requests]
        # A file is decoded only when its turn comes, so that a batch of long ones is never in memory.
        chunks = (chunk for job in jobs for chunk in self._chunks(job))
        while group := list(itertools.islice(chunks, self._encoder.max_rows)):
            self._transcribe(group)
        return [error_response(job.error) if job.error else _response(job, self._outputs) for job in jobs]

    def _chunks(self, job: _Job) -> Iterator[_Chunk]:
        try:
            options = Options.read(json.loads(job.request.parameters()), self._shape, self._context_tokens)
            files = input_array(job.request, "audio").ravel()
            job.texts = [""] * len(files)
            for row, encoded in enumerate(files):
                samples = decode_audio(encoded, row_name("audio file", row, len(files)), self._max_audio_s)
                job.durations_s.append(len(samples) / SAMPLE_RATE)
                for chunk in cut_at_pauses(samples, self._shape.window_samples):
                    if job.request.is_cancelled():
                        job.error = HeadwayError("the request was cancelled")
                        return
                    yield _Chunk(job, row, chunk, options)
        except BadInput as error:
            job.error = error

    def _transcribe(self, chunks: list[_Chunk]) -> None:
        features = [log_mel(chunk.samples, self._shape.window_samples, self._filters) for chunk in chunks]
        states = self._encoder.run({"input_features": np.stack(features)}, "hidden_states")
        sequences = self._decoder.transcribe(states, [chunk.options for chunk in chunks])
        for chunk, tokens in zip(chunks, sequences, strict=True):
            chunk.job.languages.setdefault(chunk.row, self._languages.get(tokens[1], "en"))
            # In languages that put spaces between words, a chunk's text begins with one.
            chunk.job.texts[chunk.row] += self._tokenizer.decode(tokens[self._shape.prompt_tokens :])


def _response(job: _Job, outputs: set[str]) -> Any:
    values = {
        "text": np.array([_TIMESTAMP.sub("", text).strip().encode() for text in job.texts], object),
        "language": np.array([job.languages.get(row, "").encode() for row in range(len(job.texts))], object),
        "duration": np.array(job.durations_s),
    }
    tensors = [pb_utils.Tensor(name, own.reshape(-1, 1)) for name, own in values.items() if name in outputs]
    return pb_utils.InferenceResponse(tensors)
