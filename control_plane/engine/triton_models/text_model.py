"""What `embed` and `rerank` share: tokenize a batch, group its rows by length, and call the encoder."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from control_plane.engine.triton_models.backend import EncoderClient, LoadedModel, error_response, utf8_text
from control_plane.errors import BadInput
from control_plane.model_contract.error_tags import ErrorTag, tagged
from control_plane.model_contract.manifest import TOKEN_INPUTS, TOKENIZER_FILE, Manifest
from control_plane.model_contract.parameters import truncates
from control_plane.scheduling.grouping import group_by_length

MAX_TEXT_BYTES = 100_000


class TextModel(ABC):
    output: ClassVar[str]
    encoder_inputs: ClassVar[tuple[str, ...]]
    encoder_output: ClassVar[str]

    @abstractmethod
    def tokenize(self, request: Any) -> list[Encoding]:
        """One for each row of the request."""

    def initialize(self, arguments: dict[str, str]) -> None:
        model = LoadedModel(arguments)
        self._encoder = EncoderClient(model, 64)
        self._max_tokens = Manifest.read(self._encoder.folder).max_tokens
        self._tokenizer = Tokenizer.from_file(str(self._encoder.folder / TOKENIZER_FILE))
        if truncates(model.parameters):
            self._tokenizer.enable_truncation(self._max_tokens)

    def execute(self, requests: list[Any]) -> list[Any]:
        rows: list[Encoding] = []
        outcomes: list[slice | Exception] = []
        for request in requests:
            try:
                tokenized = self.tokenize(request)
            except BadInput as error:
                outcomes.append(error)
                continue
            outcomes.append(slice(len(rows), len(rows) + len(tokenized)))
            rows += tokenized
        results = self._run(rows)
        return [
            error_response(outcome)
            if isinstance(outcome, Exception)
            else pb_utils.InferenceResponse([pb_utils.Tensor(self.output, np.array(results[outcome]))])
            for outcome in outcomes
        ]

    def checked_text(self, raw: bytes, name: str) -> str:
        if not raw:
            raise BadInput(f"{name} is empty: it needs at least 1 character")
        if len(raw) > MAX_TEXT_BYTES:
            raise _too_long(
                name, f"{len(raw)} bytes", f"{MAX_TEXT_BYTES} bytes and {self._max_tokens} tokens"
            )
        return utf8_text(raw, name)

    def checked_tokens(self, name: str, *texts: str) -> Encoding:
        """Of one text, or of a pair."""
        tokens = self._tokenizer.encode(*texts)
        if not 0 < len(tokens) <= self._max_tokens:
            raise _too_long(name, f"{len(tokens)} tokens", str(self._max_tokens))
        return tokens

    def _run(self, rows: list[Encoding]) -> list[NDArray[np.float32]]:
        results: dict[int, NDArray[np.float32]] = {}
        for group in group_by_length([len(row) for row in rows], self._encoder.max_rows):
            results.update(zip(group, self._encode([rows[index] for index in group]), strict=True))
        return [results[index] for index in range(len(rows))]

    def _encode(self, rows: list[Encoding]) -> NDArray[np.float32]:
        inputs = {name: np.zeros((len(rows), len(rows[-1])), np.int64) for name in self.encoder_inputs}
        for name, padded in inputs.items():
            for index, row in enumerate(rows):
                padded[index, : len(row)] = getattr(row, TOKEN_INPUTS[name])
        return self._encoder.run(inputs, self.encoder_output)


def _too_long(name: str, size: str, limit: str) -> BadInput:
    return BadInput(tagged(f"{name} has {size}, but the limit is {limit}: split it", ErrorTag.TOO_LONG))
