"""An encoder's or an image model's graph in fp16, and how far its answers are from the original's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from tokenizers import Tokenizer

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.errors import HeadwayError
from control_plane.export.int8 import sample_sentences
from control_plane.model_contract.manifest import ONNX_FILE, TOKENIZER_FILE

# Of the largest output. Rounding in fp16 stays near a tenth of it; a wrong graph is near 1.
TOLERANCE = 0.03
Feed = dict[str, NDArray[Any]]


def write_half(source: Path, target: Path) -> None:
    """Inputs and outputs keep their types, so the config and its clients need no change."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
    # The converter appends its casts, and TensorRT's parser wants each node after its inputs.
    model.topological_sort()
    (data := target.with_name(target.name + ".data")).unlink(missing_ok=True)
    onnx.save(model.model, target, save_as_external_data=True, location=data.name)


def halve(folder: Path, max_tokens: int) -> str:
    """Replaces the folder's graph, and says what that cost."""
    cases = expected_answers(folder, max_tokens, 3)
    write_half(folder / ONNX_FILE, folder / ONNX_FILE)
    return require_close(open_session(folder / ONNX_FILE), cases, "the fp16 graph")


def expected_answers(folder: Path, max_tokens: int, most_rows: int) -> list[tuple[Feed, NDArray[Any]]]:
    """Of the folder's own graph, on the CPU."""
    session = open_session(folder / ONNX_FILE)
    return [(feed, session.run(None, feed)[0]) for feed in _feeds(session, folder, max_tokens, most_rows)]


def require_close(session: Any, cases: list[tuple[Feed, NDArray[Any]]], name: str) -> str:
    errors = [np.abs(session.run(None, feed)[0] - expected).max() for feed, expected in cases]
    share = float(np.max(errors) / max(np.abs(expected).max() for _, expected in cases))
    if not share <= TOLERANCE:
        raise HeadwayError(f"{name} is off by {share:.1%} of the largest output: use --precision fp32")
    return f"{name} is within {share:.2%} of the largest output"


def _feeds(session: Any, folder: Path, max_tokens: int, most_rows: int) -> Iterator[Feed]:
    """One row, a batch, and for text the longest that the model takes."""
    inputs = session.get_inputs()
    if inputs[0].name != "input_ids":
        for rows in {1, most_rows}:
            shape = rows, *inputs[0].shape[1:]
            yield {inputs[0].name: np.random.default_rng(0).standard_normal(shape, np.float32)}
        return
    tokenizer, sentences = Tokenizer.from_file(str(folder / TOKENIZER_FILE)), sample_sentences()
    tokenizer.enable_truncation(max_tokens)
    tokenizer.enable_padding()
    for texts in (sentences[:1], sentences[:most_rows], [" ".join(sentences)]):
        rows = tokenizer.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        yield {
            each.name: np.array([getattr(row, fields[each.name]) for row in rows], np.int64)
            for each in inputs
        }
