"""Graphs in int8 and fp16, and how far an export's answers may be from the original's."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from scipy.linalg import hadamard
from tokenizers import Tokenizer

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.errors import HeadwayError
from control_plane.export.graph import MICROSOFT, GraphWriter
from control_plane.model_contract.manifest import ONNX_FILE, TOKEN_INPUTS, TOKENIZER_FILE

# Of the largest logit. Rounding in fp32 stays near 1e-6 of it; a wrong graph is near 1.
LOGIT_TOLERANCE = 1e-3
# Of the largest output. Rounding in fp16 stays near a tenth of it; a wrong graph is near 1.
HALF_TOLERANCE = 0.03
Inputs = dict[str, NDArray[Any]]
_WEIGHT_LEVELS = _INPUT_LEVELS = 127
# Of a row whose root mean square is 1, and whose values are near normal.
_UNIT_ROW_RANGE = 4.25
_MAX_MIXED = 32
_SAMPLE_TEXT = Path(__file__).with_name("sample_text.txt")


def sample_text() -> str:
    """For measuring what precision costs. Nothing is calibrated on it, or on any other text."""
    return _SAMPLE_TEXT.read_text(encoding="utf-8")


def sample_sentences() -> list[str]:
    return [part.strip() + "." for part in " ".join(sample_text().split()).split(".") if part.strip()]


def require_same_logits(name: str, differences: Any, expected: NDArray[np.float32]) -> float:
    """Returns the largest difference."""
    if not (error := float(np.abs(differences).max())) <= LOGIT_TOLERANCE * np.abs(expected).max():
        raise HeadwayError(f"the exported {name} differs from transformers by {error:.2g} in a logit")
    return error


class Int8Products:
    """Matrix products in 8-bit integers. No row's scale depends on the rows beside it."""

    def __init__(self, graph: GraphWriter) -> None:
        self._graph = graph
        self._zero = graph.constant(np.uint8(128))
        self._inputs: dict[str, tuple[str, str]] = {}

    def of_unit_rows(self, source: str, weight: NDArray[np.float32]) -> str:
        """For the output of a norm in a rotated basis, where one scale suits every row."""
        if source not in self._inputs:
            inputs = [source, self._scale(_UNIT_ROW_RANGE), self._zero]
            self._inputs[source] = self._graph.node("QuantizeLinear", inputs), ""
        return self._product(self._inputs[source][0], _UNIT_ROW_RANGE, weight)

    def of_any_rows(self, source: str, weight: NDArray[np.float32]) -> str:
        """A Hadamard transform first spreads each outlier over its neighbours, and the weights undo it.

        The product is a matrix, with the source's leading dimensions made one.
        """
        graph, size = self._graph, int(np.gcd(len(weight), _MAX_MIXED))
        mixer = (hadamard(size) / np.sqrt(size)).astype(np.float32)
        if source not in self._inputs:
            blocks = graph.node("Reshape", [source, graph.integers([-1, size])])
            mixed = graph.node("MatMul", [blocks, graph.constant(mixer)])
            mixed = graph.node("Reshape", [mixed, graph.integers([-1, len(weight)])])
            low, high = (graph.node(op, [mixed, graph.integers([-1])]) for op in ("ReduceMin", "ReduceMax"))
            largest = graph.node("Max", [graph.node("Neg", [low]), high, graph.constant(np.float32(1e-20))])
            scales = graph.node(
                "Mul", [graph.node("Reshape", [largest, graph.integers([-1])]), self._scale(1)]
            )
            zeros = graph.node("Expand", [self._zero, graph.node("Shape", [scales])])
            self._inputs[source] = graph.node("QuantizeLinear", [mixed, scales, zeros], axis=0), largest
        quantized, largest = self._inputs[source]
        unmixing = (mixer @ weight.reshape(-1, size, weight.shape[1])).reshape(weight.shape)
        return graph.node("Mul", [self._product(quantized, 1, unmixing), largest])

    def _scale(self, limit: float) -> str:
        return self._graph.constant(np.float32(limit / _INPUT_LEVELS))

    def _product(self, quantized: str, limit: float, weight: NDArray[np.float32]) -> str:
        graph = self._graph
        levels, scales = quantize_columns(weight)
        inputs = [quantized, graph.weight(levels), self._scale(limit), graph.weight(scales), self._zero]
        return graph.node("MatMulIntegerToFloat", inputs, domain=MICROSOFT)


def quantize_columns(weight: NDArray[np.float32]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Returns the levels, and each column's scale.

    A CPU without VNNI adds the products of rows 0 and 1, 2 and 3, and so on, in 16 bits. With inputs up to
    255, that is safe if no such pair of levels sums to more than 128.
    """
    pairs = weight[:-1:2] + weight[1::2]
    largest = np.maximum(np.abs(weight).max(axis=0), np.abs(pairs).max(axis=0, initial=0))
    scales = (largest / _WEIGHT_LEVELS).clip(min=1e-30).astype(np.float32)
    return np.rint(weight / scales).astype(np.int8), scales


def quantize_and_compare(path: Path, texts: list[Mapping[str, list[int]]]) -> list[tuple[Any, Any]]:
    """Makes an encoder's graph int8, and returns its output for each tokenized text, before and after."""

    def outputs() -> list[Any]:
        session = open_session(path)
        names = [tensor.name for tensor in session.get_inputs()]
        rows = [
            {name: np.array([text.get(name, [0] * len(text["input_ids"]))]) for name in names}
            for text in texts
        ]
        return [session.run(None, row)[0][0] for row in rows]

    before = outputs()
    _quantize_file(path)
    return list(zip(before, outputs(), strict=True))


def _quantize_file(path: Path) -> None:
    """Rewrites each product with a matrix of weights, in a graph that torch exported."""
    model = onnx.load(path)
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    graph = GraphWriter(path, opset=next(opset.version for opset in model.opset_import if not opset.domain))
    products = Int8Products(graph)
    used: set[str] = set()
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in tensors and tensors[node.input[1]].ndim == 2:
            source, weight = node.input[0], tensors[node.input[1]]
            leading = graph.node("Shape", [source], end=-1)
            shape = graph.node("Concat", [leading, graph.integers(weight.shape[1:])], axis=0)
            graph.node("Reshape", [products.of_any_rows(source, weight), shape], node.output)
        else:
            graph.proto.node.append(node)
            used.update(node.input)
    for name in sorted(used & tensors.keys()):
        # Shapes and axes must be in the graph itself, where shape inference can read them.
        (graph.weight if tensors[name].nbytes > 1024 else graph.constant)(tensors[name], name)
    graph.proto.input.extend(model.graph.input)
    graph.proto.output.extend(model.graph.output)
    graph.save()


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


def expected_answers(folder: Path, max_tokens: int, max_rows: int) -> list[tuple[Inputs, NDArray[Any]]]:
    """Of the folder's own graph, on the CPU."""
    session = open_session(folder / ONNX_FILE)
    return [
        (feed, session.run(None, feed)[0]) for feed in _sample_inputs(session, folder, max_tokens, max_rows)
    ]


def require_close(session: Any, cases: list[tuple[Inputs, NDArray[Any]]], name: str) -> str:
    errors = [np.abs(session.run(None, feed)[0] - expected).max() for feed, expected in cases]
    share = float(np.max(errors) / max(np.abs(expected).max() for _, expected in cases))
    if not share <= HALF_TOLERANCE:
        raise HeadwayError(f"{name} is off by {share:.1%} of the largest output: use --precision fp32")
    return f"{name} is within {share:.2%} of the largest output"


def _sample_inputs(session: Any, folder: Path, max_tokens: int, max_rows: int) -> Iterator[Inputs]:
    """One row, a batch, and for text the longest that the model takes."""
    inputs = session.get_inputs()
    if (names := [tensor.name for tensor in inputs])[0] not in TOKEN_INPUTS:
        for count in {1, max_rows}:
            yield {
                names[0]: np.random.default_rng(0).standard_normal((count, *inputs[0].shape[1:]), np.float32)
            }
        return
    tokenizer, sentences = Tokenizer.from_file(str(folder / TOKENIZER_FILE)), sample_sentences()
    tokenizer.enable_truncation(max_tokens)
    tokenizer.enable_padding()
    for texts in (sentences[:1], sentences[:max_rows], [" ".join(sentences)]):
        rows = tokenizer.encode_batch(texts)
        yield {name: np.array([getattr(row, TOKEN_INPUTS[name]) for row in rows], np.int64) for name in names}
