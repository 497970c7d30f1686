"""Exports a text encoder with its pooling, and checks the graph against `transformers`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.errors import BadInput, HeadwayError
from control_plane.export.checkpoint import fingerprint, load_weights, read_json, save_tokenizer, token_limit
from control_plane.export.int8 import quantize_and_compare, sample_sentences
from control_plane.model_contract.manifest import ONNX_FILE, Manifest, Precision

MIN_COSINE = 0.99999
MIN_INT8_COSINE = 0.95
_POOLING_KEYS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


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


def export_encoder(checkpoint: str, source: Path, folder: Path, precision: Precision) -> str:
    """Writes the model into `folder`, and says how well it matched."""
    tokenizer = save_tokenizer(source, folder)
    encoder = load_weights(transformers.AutoModel, source, attn_implementation="eager")
    model = _Pooled(encoder, *_pooling_of(source)).eval()
    max_tokens = token_limit(encoder, tokenizer)

    def batch(lengths: list[int]) -> tuple[Any, Any]:
        mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
        ids = torch.randint(5, len(tokenizer), mask.shape, generator=torch.Generator().manual_seed(0))
        return ids * mask, mask

    axes = {0: "batch", 1: "tokens"}
    torch.onnx.export(
        model,
        batch([5, 8, 3]),
        folder / ONNX_FILE,
        input_names=["input_ids", "attention_mask"],
        # An output named "embedding" collides with a node's name, and makes the graph invalid.
        output_names=["sentence_embedding"],
        dynamic_shapes=(axes, axes),
        external_data=True,
        verbose=False,
    )

    session = open_session(folder / ONNX_FILE)
    cosines = []
    for lengths in ([2], [max_tokens], [7, 3, min(40, max_tokens), 12]):
        ids, mask = batch(lengths)
        (actual,) = session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})
        for row, length in enumerate(lengths):
            # The reference sees each text alone, so padding that leaks is caught too.
            with torch.no_grad():
                expected = model(ids[row : row + 1, :length], mask[row : row + 1, :length])[0].numpy()
            cosines.append(_cosine(actual[row], expected))
    cosine = float(np.min(cosines))
    if not cosine >= MIN_COSINE:
        raise HeadwayError(f"the exported encoder matches transformers only to a cosine of {cosine:.5f}")
    check = f"cosine to transformers at least {min(cosine, 1):.6f}"
    if precision == "int8":
        texts = [tokenizer(each, truncation=True, max_length=max_tokens) for each in sample_sentences()]
        losses = [_cosine(*pair) for pair in quantize_and_compare(folder / ONNX_FILE, texts)]
        check = (
            f"cosine to fp32 on {len(texts)} sentences: mean {np.mean(losses):.4f}, least {min(losses):.4f}"
        )
        if not np.min(losses) >= MIN_INT8_COSINE:
            raise HeadwayError(f"int8 loses too much ({check}): export it in fp32")
    Manifest("encoder", checkpoint, precision, max_tokens, fingerprint(folder)).write(folder)
    return check


def _cosine(one: Any, other: Any) -> float:
    return float(one @ other / np.linalg.norm(one) / np.linalg.norm(other))
