"""Writes Whisper as three graphs: the encoder, and the two that `engine/speech/whisper.py` drives."""

from pathlib import Path
from typing import Any

from onnx import TensorProto

from control_plane.engine.speech.whisper import CROSS_FILE, STEP_FILE, layer_names
from control_plane.export.graph import MICROSOFT, GraphWriter
from control_plane.model_contract.manifest import ONNX_FILE, WhisperShape


def write_whisper(model: Any, shape: WhisperShape, folder: Path) -> None:
    _write_encoder(_Layers(folder / ONNX_FILE), model.model.encoder)
    _write_cross(_Layers(folder / CROSS_FILE), model.model.decoder, shape)
    _write_step(_Layers(folder / STEP_FILE), model, shape)


class _Layers(GraphWriter):
    """Adds torch's modules to a graph."""

    def parameter(self, tensor: Any) -> str:
        return self.weight(tensor.detach().float().contiguous().numpy())

    def linear(self, source: str, layer: Any, *output: str) -> str:
        inputs = [source, self.parameter(layer.weight.T)]
        if layer.bias is None:
            return self.node("MatMul", inputs, output)
        return self.node("Add", [self.node("MatMul", inputs), self.parameter(layer.bias)], output)

    def norm(self, source: str, layer: Any, *output: str) -> str:
        inputs = [source, self.parameter(layer.weight), self.parameter(layer.bias)]
        return self.node("LayerNormalization", inputs, output, epsilon=layer.eps)

    def reshape(self, source: str, *dims: int) -> str:
        """A dimension of 0 stays as it is."""
        return self.node("Reshape", [source, self.integers(dims)])

    def add_feed_forward(self, residual: str, layer: Any) -> str:
        widened = self.node("Gelu", [self.linear(self.norm(residual, layer.final_layer_norm), layer.fc1)])
        return self.node("Add", [residual, self.linear(widened, layer.fc2)])

    def add_attention_of_one_token(
        self, residual: str, normed: str, attention: Any, keys: str, values: str
    ) -> str:
        query = self.reshape(self.linear(normed, attention.q_proj), 0, attention.num_heads, 1, -1)
        scores = self.node("FusedMatMul", [query, keys], domain=MICROSOFT, alpha=attention.scaling)
        attended = self.reshape(self.node("MatMul", [self.node("Softmax", [scores]), values]), 0, -1)
        return self.node("Add", [residual, self.linear(attended, attention.out_proj)])


def _write_encoder(graph: _Layers, encoder: Any) -> None:
    states = graph.input("input_features", TensorProto.FLOAT, ["rows", "mel_bins", "frames"])
    for layer in (encoder.conv1, encoder.conv2):
        inputs = [states, graph.parameter(layer.weight), graph.parameter(layer.bias)]
        states = graph.node(
            "Gelu", [graph.node("Conv", inputs, strides=layer.stride, pads=layer.padding * 2)]
        )
    states = graph.node("Transpose", [states], perm=[0, 2, 1])
    states = graph.node("Add", [states, graph.parameter(encoder.embed_positions.weight)])
    for layer in encoder.layers:
        attention, normed = layer.self_attn, graph.norm(states, layer.self_attn_layer_norm)
        # One operator, so that the scores of 1,500 positions by 1,500 are never all in memory.
        attended = graph.node(
            "MultiHeadAttention",
            [graph.linear(normed, each) for each in (attention.q_proj, attention.k_proj, attention.v_proj)],
            domain=MICROSOFT,
            num_heads=attention.num_heads,
        )
        states = graph.node("Add", [states, graph.linear(attended, attention.out_proj)])
        states = graph.add_feed_forward(states, layer)
    graph.norm(states, encoder.layer_norm, graph.output("hidden_states", ["rows", "positions", "width"]))
    graph.save()


def _cache_dims(shape: WhisperShape, positions: str) -> tuple[list[int | str], list[int | str]]:
    """Of keys, and of values."""
    return ["rows", shape.heads, shape.head_size, positions], [
        "rows",
        shape.heads,
        positions,
        shape.head_size,
    ]


def _write_cross(graph: _Layers, decoder: Any, shape: WhisperShape) -> None:
    states = graph.input("hidden_states", TensorProto.FLOAT, ["rows", "heard", shape.heads * shape.head_size])
    for index, layer in enumerate(decoder.layers):
        for name, dims, projection, order in zip(
            layer_names("cross", index),
            _cache_dims(shape, "heard"),
            (layer.encoder_attn.k_proj, layer.encoder_attn.v_proj),
            ([0, 2, 3, 1], [0, 2, 1, 3]),
            strict=True,
        ):
            by_head = graph.reshape(graph.linear(states, projection), 0, 0, shape.heads, shape.head_size)
            graph.node("Transpose", [by_head], [graph.output(name, dims)], perm=order)
    graph.save()


def _write_step(graph: _Layers, model: Any, shape: WhisperShape) -> None:
    decoder = model.model.decoder
    tokens = graph.input("input_ids", TensorProto.INT64, ["rows"])
    position = graph.input("position", TensorProto.INT64, [1])
    embedded = [
        graph.node("Gather", [graph.parameter(table.weight), indices])
        for table, indices in ((decoder.embed_tokens, tokens), (decoder.embed_positions, position))
    ]
    states = graph.node("Add", embedded)

    def declare(role: str, layer: int) -> list[str]:
        named = zip(layer_names(role, layer), _cache_dims(shape, role), strict=True)
        if role == "present":
            return [graph.output(name, dims) for name, dims in named]
        return [graph.input(name, TensorProto.FLOAT, dims) for name, dims in named]

    for index, layer in enumerate(decoder.layers):
        (past_keys, past_values), (keys, values) = declare("past", index), declare("present", index)
        attention, normed = layer.self_attn, graph.norm(states, layer.self_attn_layer_norm)
        key = graph.reshape(graph.linear(normed, attention.k_proj), 0, shape.heads, shape.head_size, 1)
        value = graph.reshape(graph.linear(normed, attention.v_proj), 0, shape.heads, 1, shape.head_size)
        graph.node("Concat", [past_keys, key], [keys], axis=3)
        graph.node("Concat", [past_values, value], [values], axis=2)
        states = graph.add_attention_of_one_token(states, normed, attention, keys, values)
        normed = graph.norm(states, layer.encoder_attn_layer_norm)
        states = graph.add_attention_of_one_token(
            states, normed, layer.encoder_attn, *declare("cross", index)
        )
        states = graph.add_feed_forward(states, layer)
    logits = graph.output("logits", ["rows", model.config.vocab_size])
    graph.linear(graph.norm(states, decoder.layer_norm), model.proj_out, logits)
    graph.save()
