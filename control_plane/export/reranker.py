"""Exports a cross-encoder with one label, and checks the graph against `transformers`."""

import inspect
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.errors import HeadwayError
from control_plane.export.checkpoint import fingerprint, load_weights, save_tokenizer, token_limit
from control_plane.export.int8 import quantize_and_compare, sample_sentences
from control_plane.model_contract.manifest import ONNX_FILE, Manifest, Precision

# Scores span about -10 to 10, and rounding in fp32 stays near 1e-5.
SCORE_TOLERANCE = 1e-3
INT8_SCORE_TOLERANCE = 1.0
_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
_MAX_CHECK_TOKENS = 1024


class _Scored(torch.nn.Module):  # type: ignore[misc]
    """Takes token types even if it ignores them, so that one config suits every checkpoint."""

    def __init__(self, model: Any, uses_types: bool) -> None:
        super().__init__()
        self.model, self.uses_types = model, uses_types

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        # The engine pads with zeros, but some models find the end of a row by their own padding token.
        input_ids = input_ids + (1 - attention_mask) * (self.model.config.pad_token_id or 0)
        types = {"token_type_ids": token_type_ids} if self.uses_types else {}
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **types).logits


def export_reranker(checkpoint: str, source: Path, folder: Path, precision: Precision) -> str:
    """Writes the model into `folder`, and says how well it matched."""
    tokenizer = save_tokenizer(source, folder)
    classifier = load_weights(
        transformers.AutoModelForSequenceClassification, source, attn_implementation="eager"
    )
    uses_types = "token_type_ids" in inspect.signature(classifier.forward).parameters
    sample = tokenizer("a", "b")
    model = _Scored(classifier, uses_types and "token_type_ids" in sample).eval()
    max_tokens = token_limit(classifier, tokenizer)
    document_type = max(sample.get("token_type_ids", [0]))

    def batch(lengths: list[int]) -> tuple[Any, ...]:
        positions, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
        mask = (positions < ends).long()
        ids = torch.randint(5, len(tokenizer), mask.shape, generator=torch.Generator().manual_seed(0))
        return ids * mask, mask, (positions >= ends // 2) * mask * document_type

    torch.onnx.export(
        model,
        batch([5, 8, 3]),
        folder / ONNX_FILE,
        input_names=_INPUTS,
        output_names=["logits"],
        dynamic_shapes=[{0: "batch", 1: "tokens"}] * len(_INPUTS),
        external_data=True,
        verbose=False,
    )

    session = open_session(folder / ONNX_FILE)
    errors = []
    for lengths in ([3], [min(max_tokens, _MAX_CHECK_TOKENS)], [7, 3, min(40, max_tokens), 12]):
        inputs = batch(lengths)
        (actual,) = session.run(
            None, {name: each.numpy() for name, each in zip(_INPUTS, inputs, strict=True)}
        )
        for row, length in enumerate(lengths):
            # The reference sees each pair alone, so padding that leaks is caught too.
            with torch.no_grad():
                expected = model(*(each[row : row + 1, :length] for each in inputs)).item()
            errors.append(abs(actual[row, 0] - expected))
    error = float(np.max(errors))
    if not error <= SCORE_TOLERANCE:
        raise HeadwayError(f"the exported reranker differs from transformers by {error:.2g} in a score")
    check = f"scores within {error:.1e} of transformers"
    if precision == "int8":
        # A sentence's first words ask for it, and for its neighbour.
        pairs = [
            tokenizer(" ".join(one.split()[:6]), document, truncation=True, max_length=max_tokens)
            for one, other in itertools.pairwise(sample_sentences())
            for document in (one, other)
        ]
        losses = [abs(a - b).item() for a, b in quantize_and_compare(folder / ONNX_FILE, pairs)]
        mean, most = np.mean(losses), max(losses)
        check = f"{len(pairs)} scores differ from fp32 by {mean:.3f} on average, and {most:.3f} at most"
        if not np.max(losses) <= INT8_SCORE_TOLERANCE:
            raise HeadwayError(f"int8 loses too much ({check}): export it in fp32")
    Manifest("reranker", checkpoint, precision, max_tokens, fingerprint(folder)).write(folder)
    return check
