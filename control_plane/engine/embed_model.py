"""`embed` as Triton sees it: tokenizes a batch of texts, groups them by length, and calls the encoder."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray
from tokenizers import Tokenizer

from control_plane.engine.backend import LoadedModel, error_response, input_array, utf8_text
from control_plane.engine.manifest import TOKENIZER_FILE, Manifest
from control_plane.engine.settings import whole_number
from control_plane.errors import BadInput
from control_plane.scheduling.grouping import group_by_length

MAX_TEXT_BYTES = 100_000


class EmbedModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        model = LoadedModel.from_arguments(arguments)
        self._encoder = model.parameters["encoder"]
        self._encoder_rows = whole_number(model.parameters, "encoder_batch_size", 64, 1, 65536)
        self._truncate = model.parameters.get("truncate", "false").lower() == "true"
        # The tokenizer lies with the encoder's weights, so that one export replaces both at once.
        exported = model.folder.parent.parent / self._encoder / model.folder.name
        self._max_tokens = Manifest.read(exported).max_tokens
        self._tokenizer = Tokenizer.from_file(str(exported / TOKENIZER_FILE))
        if self._truncate:
            self._tokenizer.enable_truncation(self._max_tokens)

    def execute(self, requests: list[Any]) -> list[Any]:
        rows: list[list[int]] = []
        outcomes: list[slice | Exception] = []
        for request in requests:
            try:
                tokenized = self._tokenize(input_array(request, "text").ravel())
            except BadInput as error:
                outcomes.append(error)
                continue
            outcomes.append(slice(len(rows), len(rows) + len(tokenized)))
            rows += tokenized
        embeddings = self._embed(rows)
        return [
            error_response(outcome)
            if isinstance(outcome, Exception)
            else pb_utils.InferenceResponse([pb_utils.Tensor("embedding", np.array(embeddings[outcome]))])
            for outcome in outcomes
        ]

    def _tokenize(self, texts: NDArray[np.object_]) -> list[list[int]]:
        rows = []
        for index, raw in enumerate(texts):
            name = f"text {index}" if len(texts) > 1 else "the text"
            if not raw:
                raise BadInput(f"{name} is empty: it needs at least 1 character")
            if len(raw) > MAX_TEXT_BYTES:
                raise BadInput(
                    f"{name} has {len(raw)} bytes, but the limit is {MAX_TEXT_BYTES} bytes "
                    f"and {self._max_tokens} tokens: split it"
                )
            tokens = self._tokenizer.encode(utf8_text(raw, name)).ids
            if not 0 < len(tokens) <= self._max_tokens:
                raise BadInput(
                    f"{name} has {len(tokens)} tokens, but the limit is {self._max_tokens}: split it"
                )
            rows.append(tokens)
        return rows

    def _embed(self, rows: list[list[int]]) -> list[NDArray[np.float32]]:
        embeddings: dict[int, NDArray[np.float32]] = {}
        for group in group_by_length([len(row) for row in rows], self._encoder_rows):
            embeddings.update(zip(group, self._encode([rows[index] for index in group]), strict=True))
        return [embeddings[index] for index in range(len(rows))]

    def _encode(self, rows: list[list[int]]) -> NDArray[np.float32]:
        ids = np.zeros((len(rows), len(rows[-1])), np.int64)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            mask[index, : len(row)] = 1
        response = pb_utils.InferenceRequest(
            model_name=self._encoder,
            inputs=[pb_utils.Tensor("input_ids", ids), pb_utils.Tensor("attention_mask", mask)],
            requested_output_names=["sentence_embedding"],
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return np.array(pb_utils.get_output_tensor_by_name(response, "sentence_embedding").as_numpy())
