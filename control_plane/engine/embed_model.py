"""`embed` as Triton sees it: texts to vectors."""

from typing import Any

from tokenizers import Encoding

from control_plane.engine.triton_models.backend import input_array, row_name
from control_plane.engine.triton_models.text_model import TextModel


class EmbedModel(TextModel):
    output = "embedding"
    encoder_inputs = ("input_ids", "attention_mask")
    encoder_output = "sentence_embedding"

    def tokenize(self, request: Any) -> list[Encoding]:
        texts = input_array(request, "text").ravel()
        rows = []
        for index, raw in enumerate(texts):
            name = row_name("text", index, len(texts))
            rows.append(self.checked_tokens(name, self.checked_text(raw, name)))
        return rows
