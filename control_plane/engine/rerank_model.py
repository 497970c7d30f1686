"""`rerank` as Triton sees it: pairs of a query and a document to logits."""

from typing import Any

from tokenizers import Encoding

from control_plane.engine.triton_models.backend import input_array, row_name
from control_plane.engine.triton_models.text_model import TextModel


class RerankModel(TextModel):
    output = "score"
    encoder_inputs = ("input_ids", "attention_mask", "token_type_ids")
    encoder_output = "logits"

    def tokenize(self, request: Any) -> list[Encoding]:
        queries, documents = (input_array(request, name).ravel() for name in ("query", "document"))
        rows = []
        # Triton has checked that both have as many rows.
        for index, (query, document) in enumerate(zip(queries, documents, strict=True)):
            name = row_name("document", index, len(documents))
            pair = (
                self.checked_text(query, row_name("query", index, len(queries))),
                self.checked_text(document, name),
            )
            rows.append(self.checked_tokens(f"{name} with its query", *pair))
        return rows
