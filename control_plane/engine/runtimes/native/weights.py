"""Finds a decoder's weights in the graph that `export/llama_graph.py` wrote, by the order of its nodes."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from control_plane.errors import HeadwayError
from control_plane.model_contract.manifest import DecoderShape

_NORMS = {
    "SimplifiedLayerNormalization": 1,
    "SkipSimplifiedLayerNormalization": 2,
}  # and their weights' place
_RESHAPING = {"Cast", "Concat", "Gather", "Identity", "Reshape", "Split"}
_QUANTIZING = {"Expand", "Max", "Neg", "QuantizeLinear", "ReduceMax", "ReduceMin", "Shape"}


class UnknownGraph(HeadwayError):
    """One that export did not write, or that was changed since."""


class Stored(NamedTuple):
    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def map(self) -> NDArray[Any]:
        """What is read of it stays resident only as long as the array."""
        if self.path.stat().st_size < self.offset + math.prod(self.shape) * self.dtype.itemsize:
            raise HeadwayError(f"{self.path} is cut short: run 'headway export'")
        return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, self.shape))


@dataclass
class Linear:
    weights: Stored  # [inputs, outputs]
    scales: Stored | None  # in int8
    mixed: int  # the size of the Hadamard transform of its inputs
    bias: Stored | None = None


class RmsNorm(NamedTuple):
    weights: Stored
    epsilon: float


class LayerWeights(NamedTuple):
    norms: list[RmsNorm]  # before attention, then any of the queries and the keys, then before the MLP
    linears: list[Linear]  # QKV, attention's output, gate, up and down
    window: int


class DecoderWeights(NamedTuple):
    embeddings: Stored
    rotary: list[Stored]  # cosines and sines
    heads: int
    layers: list[LayerWeights]
    final_norm: RmsNorm
    head: Linear


def find_weights(path: Path, shape: DecoderShape) -> DecoderWeights:
    graph = onnx.load(path, load_external_data=False).graph
    stored = {tensor.name: _stored(path, tensor) for tensor in graph.initializer if tensor.external_data}
    constants = {tensor.name: tensor.dims for tensor in graph.initializer}
    linears: list[Linear] = []
    norms, attentions, embeddings, mixed = [], [], None, 1
    others: Counter[str] = Counter()
    for node in graph.node:
        kind, inputs = node.op_type, [stored.get(name) for name in node.input]
        options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        if kind in ("MatMul", "MatMulIntegerToFloat") and inputs[1]:
            linears.append(Linear(inputs[1], None if kind == "MatMul" else inputs[3], mixed))
            mixed = 1
        elif kind == "MatMul" and node.input[1] in constants:
            mixed = constants[node.input[1]][0]
            # Such a product has two of these, for its rows' scales.
            others["Mul"] -= 2
        elif kind == "Add" and inputs[1] and linears:
            linears[-1].bias = inputs[1]
        elif kind in _NORMS and (weights := inputs[_NORMS[kind]]):
            norms.append(RmsNorm(weights, options["epsilon"]))
        elif kind == "GroupQueryAttention":
            attentions.append((options, [table for table in inputs if table]))
        elif kind == "Gather" and inputs[0]:
            embeddings = inputs[0]
        elif kind not in _RESHAPING | _QUANTIZING:
            others[kind] += 1

    count, lanes, norms_each = shape.layers, shape.chunk_lanes + 1, (len(norms) - 1) // shape.layers
    if (
        not embeddings
        or others != {"QuickGelu": count, "Mul": count}
        or (len(linears), len(attentions)) != (5 * count + 1, lanes * count)
        or len(norms) not in (2 * count + 1, 4 * count + 1)
    ):
        raise UnknownGraph(f"{path} is not a graph that Headway exported")
    layers = [
        LayerWeights(
            norms[index * norms_each : (index + 1) * norms_each],
            linears[5 * index : 5 * index + 5],
            max(attentions[index * lanes][0].get("local_window_size", 0), 0),
        )
        for index in range(count)
    ]
    options, rotary = attentions[0]
    found = DecoderWeights(embeddings, rotary, options["num_heads"], layers, norms[-1], linears[-1])
    if not _has_shape(found, shape):
        raise UnknownGraph(f"{path} does not have the shape that its manifest gives")
    return found


def _has_shape(found: DecoderWeights, shape: DecoderShape) -> bool:
    """The library trusts these sizes."""
    hidden, size, inner = (
        found.embeddings.shape[-1],
        shape.head_size,
        found.layers[0].linears[4].weights.shape[0],
    )
    qkv, queries = (found.heads + 2 * shape.kv_heads) * size, found.heads * size
    linears = [(hidden, qkv), (queries, hidden), (hidden, inner), (hidden, inner), (inner, hidden)]
    return (
        size % 16 == found.heads % shape.kv_heads == 0
        and found.embeddings.shape == found.head.weights.shape[::-1] == (shape.vocabulary, hidden)
        and found.final_norm.weights.shape == (hidden,)
        and [table.shape[1:] for table in found.rotary] == [(size // 2,)] * 2
        and all(
            [linear.weights.shape for linear in layer.linears] == linears
            and [norm.weights.shape[0] for norm in layer.norms]
            in ([hidden] * 2, [hidden, size, size, hidden])
            for layer in found.layers
        )
    )


def _stored(graph_path: Path, tensor: onnx.TensorProto) -> Stored:
    place = {entry.key: entry.value for entry in tensor.external_data}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return Stored(
        graph_path.with_name(place["location"]), int(place.get("offset", 0)), dtype, tuple(tensor.dims)
    )
