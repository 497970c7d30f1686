"""Exports the models that torch can trace, and checks each graph against `transformers`.

They are text encoders with their pooling, cross-encoders with one label, and image classifiers.
"""

import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.errors import BadInput, HeadwayError, brief
from control_plane.export.checkpoint import Exported, load_weights, read_json, save_tokenizer, token_limit
from control_plane.export.precision import quantize_and_compare, require_same_logits, sample_sentences
from control_plane.model_contract.manifest import LABELS_FILE, ONNX_FILE, TOKEN_INPUTS, ImageShape, Precision

MIN_COSINE = 0.99999
MIN_INT8_COSINE = 0.95
# Scores span about -10 to 10, and rounding in fp32 stays near 1e-5.
SCORE_TOLERANCE = 1e-3
INT8_SCORE_TOLERANCE = 1.0
_MAX_CHECKED_PAIR_TOKENS = 1024
_CHECKED_IMAGE_BATCHES = (1, 2, 5)
_POOLING_KEYS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}
# ImageNet's, for a convolutional network that states no size and takes any.
_USUAL_PIXELS = 224


class _Pooled(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, encoder: Any, pooling: str, normalize: bool) -> None:
        super().__init__()
        self.encoder, self.pooling, self.normalize = encoder, pooling, normalize

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        states = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        if self.pooling == "cls":
            pooled = states[:, 0]
        else:
            weights = attention_mask.unsqueeze(-1).to(states.dtype)
            pooled = (states * weights).sum(1) / weights.sum(1).clamp(min=1)
        return torch.nn.functional.normalize(pooled, dim=1) if self.normalize else pooled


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


class _Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> Any:
        return self.model(pixel_values=pixel_values).logits


def export_encoder(source: Path, folder: Path, precision: Precision) -> Exported:
    tokenizer = save_tokenizer(source, folder)
    encoder = load_weights(transformers.AutoModel, source, attn_implementation="eager")
    model, max_tokens = _Pooled(encoder, *_pooling_of(source)), token_limit(encoder, tokenizer)
    # sentence-transformers cuts texts there, and the model was not trained on longer ones.
    stated = read_json(source / "sentence_bert_config.json", {}).get("max_seq_length")
    max_tokens = min(max_tokens, stated) if type(stated) is int and stated > 2 else max_tokens
    # An output named "embedding" collides with a node's name, and makes the graph invalid.
    answers = _trace_and_answer(model, "sentence_embedding", tokenizer, folder, (2, max_tokens))
    if not (cosine := np.min([_cosine(*pair) for pair in answers])) >= MIN_COSINE:
        raise HeadwayError(f"the exported encoder matches transformers only to a cosine of {cosine:.5f}")
    if precision != "int8":
        return Exported(f"cosine to transformers at least {min(cosine, 1):.6f}", max_tokens)
    texts = [tokenizer(text, truncation=True, max_length=max_tokens) for text in sample_sentences()]
    losses = [_cosine(*pair) for pair in quantize_and_compare(folder / ONNX_FILE, texts)]
    check = f"cosine to fp32 on {len(texts)} sentences: mean {np.mean(losses):.4f}, least {min(losses):.4f}"
    if not np.min(losses) >= MIN_INT8_COSINE:
        raise HeadwayError(f"int8 loses too much ({check}): export it in fp32")
    return Exported(check, max_tokens)


def export_reranker(source: Path, folder: Path, precision: Precision) -> Exported:
    tokenizer = save_tokenizer(source, folder)
    scorer = load_weights(
        transformers.AutoModelForSequenceClassification, source, attn_implementation="eager"
    )
    takes_types = "token_type_ids" in inspect.signature(scorer.forward).parameters
    model = _Scored(scorer, takes_types and "token_type_ids" in tokenizer("a", "b"))
    max_tokens = token_limit(scorer, tokenizer)
    lengths = 3, min(max_tokens, _MAX_CHECKED_PAIR_TOKENS)
    answers = _trace_and_answer(model, "logits", tokenizer, folder, lengths)
    if not (error := np.max([abs(ours - theirs) for ours, theirs in answers])) <= SCORE_TOLERANCE:
        raise HeadwayError(f"the exported reranker differs from transformers by {error:.2g} in a score")
    if precision != "int8":
        return Exported(f"scores within {error:.1e} of transformers", max_tokens)
    # A sentence's first words ask for it, and for its neighbour.
    pairs = [
        tokenizer(" ".join(one.split()[:6]), document, truncation=True, max_length=max_tokens)
        for one, other in itertools.pairwise(sample_sentences())
        for document in (one, other)
    ]
    losses = [abs(a - b).item() for a, b in quantize_and_compare(folder / ONNX_FILE, pairs)]
    mean, worst = np.mean(losses), np.max(losses)
    check = f"{len(pairs)} scores differ from fp32 by {mean:.3f} on average, and {worst:.3f} at most"
    if not worst <= INT8_SCORE_TOLERANCE:
        raise HeadwayError(f"int8 loses too much ({check}): export it in fp32")
    return Exported(check, max_tokens)


def export_image_classifier(source: Path, folder: Path, precision: Precision) -> Exported:
    classifier = load_weights(
        transformers.AutoModelForImageClassification, source, attn_implementation="eager"
    )
    config, model = classifier.config, _Logits(classifier).eval()
    shape = ImageShape(getattr(config, "num_channels", 3), *image_size(source, config), config.num_labels)
    images = torch.randn(
        max(_CHECKED_IMAGE_BATCHES), *shape.pixel_dims, generator=torch.Generator().manual_seed(0)
    )
    with torch.no_grad():
        expected = model(images).numpy()
    session = _trace(model, {"pixel_values": images[:3]}, "logits", {0: "batch"}, folder)
    # Triton reads a label a line.
    labels = [" ".join(str(config.id2label.get(index, index)).split()) for index in range(shape.labels)]
    (folder / LABELS_FILE).write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")
    errors = [
        session.run(None, {"pixel_values": images[:rows].numpy()})[0] - expected[:rows]
        for rows in _CHECKED_IMAGE_BATCHES
    ]
    error = require_same_logits("classifier", np.concatenate(errors), expected)
    return Exported(f"logits within {error:.1e} of transformers", 0, {"image": shape})


def _trace(model: Any, example: dict[str, Any], output: str, axes: dict[int, str], folder: Path) -> Any:
    """Writes the graph, and opens it."""
    torch.onnx.export(
        model.eval(),
        tuple(example.values()),
        folder / ONNX_FILE,
        input_names=list(example),
        output_names=[output],
        dynamic_shapes=[axes] * len(example),
        external_data=True,
        verbose=False,
    )
    return open_session(folder / ONNX_FILE)


def _trace_and_answer(
    model: Any, output: str, tokenizer: Any, folder: Path, length_range: tuple[int, int]
) -> Iterator[tuple[Any, Any]]:
    """Writes a text model's graph, and yields its answer to random rows beside the model's own."""
    names = inspect.signature(model.forward).parameters
    second_type = max(tokenizer("a", "b").get("token_type_ids", [0]))

    def batch(lengths: list[int]) -> dict[str, Any]:
        positions, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
        mask = (positions < ends).long()
        ids = torch.randint(5, len(tokenizer), mask.shape, generator=torch.Generator().manual_seed(0))
        tensors = ids * mask, mask, (positions >= ends // 2) * mask * second_type
        return {name: tensor for name, tensor in zip(TOKEN_INPUTS, tensors, strict=True) if name in names}

    session = _trace(model, batch([5, 8, 3]), output, {0: "batch", 1: "tokens"}, folder)
    shortest, longest = length_range
    for lengths in ([shortest], [longest], [7, 3, min(40, longest), 12]):
        inputs = batch(lengths)
        (actual,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        for row, length in enumerate(lengths):
            # The reference sees each row alone, so padding that leaks is caught too.
            with torch.no_grad():
                expected = model(*(tensor[row : row + 1, :length] for tensor in inputs.values()))
            yield actual[row], expected[0].numpy()


def _pooling_of(source: Path) -> tuple[str, bool]:
    """The pooling, and whether to normalize, as sentence-transformers' files say; else mean, normalized."""
    modules = {m["type"].rpartition(".")[2]: m["path"] for m in read_json(source / "modules.json", [])}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise BadInput(f"the sentence-transformers module '{min(others)}' is not supported")
    if "Pooling" not in modules:
        return "mean", True
    settings = read_json(source / modules["Pooling"] / "config.json", {})
    modes = [
        value if key == "pooling_mode" else _POOLING_KEYS.get(key, key)
        for key, value in settings.items()
        if key.startswith("pooling_mode") and value
    ]
    if modes not in (["mean"], ["cls"]):
        raise BadInput(f"the pooling {modes} is not supported: only mean and cls are")
    return modes[0], "Normalize" in modules


def image_size(source: Path, config: Any) -> tuple[int, int]:
    """The height and width that the checkpoint's preprocessing ends with."""
    settings = read_json(source / "processor_config.json", {}).get("image_processor") or read_json(
        source / "preprocessor_config.json", {}
    )
    cropped = settings.get("do_center_crop", True) and settings.get("crop_size")
    size = cropped or settings.get("size") or getattr(config, "image_size", None) or _USUAL_PIXELS
    match size:
        case int(side) | {"shortest_edge": int(side)} if side > 0:
            return side, side
        case [int(height), int(width)] | {"height": int(height), "width": int(width)} if (
            min(height, width) > 0
        ):
            return height, width
    raise BadInput(
        f"the image size {brief(str(size))} is not supported: give a height and a width in "
        "preprocessor_config.json"
    )


def _cosine(one: Any, other: Any) -> float:
    return float(one @ other / np.linalg.norm(one) / np.linalg.norm(other))
