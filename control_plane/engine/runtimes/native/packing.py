"""Lays weights out as the kernels read them: in panels that are two vectors of columns wide."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from control_plane.engine.runtimes.memory import reserve
from control_plane.engine.runtimes.native.library import ALIGNMENT, Format, Layer, Matrix, Model, Norm
from control_plane.engine.runtimes.native.weights import DecoderWeights, Linear, RmsNorm, Stored
from control_plane.model_contract.manifest import DecoderShape

_INPUT_ZERO = 128


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class PackedModel:
    """Owns the memory that `model` points to."""

    def __init__(self, weights: DecoderWeights, shape: DecoderShape, context_tokens: int, lanes: int) -> None:
        self._lanes = lanes
        self._vectors: list[NDArray[Any]] = []
        linears = [weights.head, *(linear for layer in weights.layers for linear in layer.linears)]
        sizes = [(*map(aligned, each.weights.shape), each.weights.dtype.itemsize) for each in linears]
        # In one piece, for huge pages. Where weights narrow to 16 bits, half of it is never touched.
        self._panels = np.frombuffer(reserve(int(np.prod(sizes, axis=1).sum()), huge_pages=True), np.uint8)
        self.weight_bytes = 0
        self._layers = (Layer * shape.layers)()
        for layer, (norms, (qkv, output, gate, up, down), window) in zip(
            self._layers, weights.layers, strict=True
        ):
            layer.attention_norm, layer.mlp_norm, layer.window = (
                self._norm(norms[0]),
                self._norm(norms[-1]),
                window,
            )
            if len(norms) > 2:
                layer.query_norm, layer.key_norm = map(self._norm, norms[1:3])
            layer.qkv, layer.attention_output = self._matrix(qkv), self._matrix(output)
            layer.gate_and_up, layer.down = self._matrix(gate, up), self._matrix(down)
        head = self._matrix(weights.head)
        # So that no padding is ever chosen as a token.
        head.bias = self._keep(np.where(np.arange(head.outputs) < shape.vocabulary, 0, -np.inf))
        cosines, sines = (table.map()[:context_tokens] for table in weights.rotary)
        self.model = Model(
            self._layers,
            self._norm(weights.final_norm),
            head,
            self._keep(cosines),
            self._keep(sines),
            kv_format=Format.FP16 if shape.kv_item_bytes == 2 else Format.FP32,
            layer_count=shape.layers,
            heads=weights.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            context_tokens=len(cosines),
        )

    def _norm(self, norm: RmsNorm) -> Norm:
        return Norm(self._keep(_padded(norm.weights)), norm.epsilon, norm.weights.shape[0])

    def _matrix(self, *linears: Linear) -> Matrix:
        """Of several, the columns alternate a vector at a time."""
        weights, first = self._columns([linear.weights for linear in linears]), linears[0]
        inputs, outputs = weights.shape
        matrix = Matrix(inputs=inputs, outputs=outputs, mixed=first.mixed)
        if first.bias:
            matrix.bias = self._keep(self._columns([linear.bias for linear in linears if linear.bias]))
        if first.scales:
            matrix.scales = self._keep(self._columns([linear.scales for linear in linears if linear.scales]))
            matrix.offsets = self._keep(_INPUT_ZERO * weights.sum(axis=0, dtype=np.int32), np.int32)
        matrix.format, words = self._words(weights)
        panels = words.reshape(len(words), outputs // (2 * self._lanes), -1).swapaxes(0, 1)
        target = self._panels[self.weight_bytes : self.weight_bytes + words.nbytes]
        target.view(words.dtype).reshape(panels.shape)[...] = panels
        matrix.panels, self.weight_bytes = target.ctypes.data, self.weight_bytes + words.nbytes
        return matrix

    def _words(self, weights: NDArray[Any]) -> tuple[Format, NDArray[Any]]:
        """In the narrowest format that loses nothing, with a row for each word of the inputs."""
        if weights.dtype == np.int8:
            bits = weights.view(np.uint8)
            return Format.INT8, np.stack([bits[place::4] for place in range(4)], axis=-1).view(np.uint32)
        if weights.dtype == np.float16:
            return Format.FP16, weights
        if not np.bitwise_or.reduce(weights.view(np.uint32), axis=None) & 0xFFFF:
            halves = weights.view(np.uint32).reshape(len(weights), -1, 2, self._lanes)
            return Format.BF16, halves[:, :, 0] >> 16 | halves[:, :, 1]
        with np.errstate(over="ignore"):
            # The first row spares most matrices the slow test.
            is_half = all(np.array_equal(part, part.astype(np.float16)) for part in (weights[0], weights))
        return (Format.FP16, weights.astype(np.float16)) if is_half else (Format.FP32, weights)

    def _columns(self, parts: Sequence[Stored]) -> NDArray[Any]:
        first, *others = arrays = [_padded(part) for part in parts]
        if not others:
            return first
        vectors = [array.reshape(*first.shape[:-1], -1, self._lanes) for array in arrays]
        return np.asarray(np.stack(vectors, axis=-2).reshape(*first.shape[:-1], -1))

    def _keep(self, values: NDArray[Any], dtype: type = np.float32) -> int:
        self._vectors.append(np.array(values, dtype))
        return int(self._vectors[-1].ctypes.data)


def _padded(stored: Stored) -> NDArray[Any]:
    padding = [(0, aligned(size) - size) for size in stored.shape]
    return np.pad(stored.map(), padding) if np.any(padding) else stored.map()
