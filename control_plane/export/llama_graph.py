"""Writes a Llama, Mistral, Qwen2 or Qwen3 model as the packed step graph that `OnnxRuntime` drives."""

from pathlib import Path
from typing import Any

import torch
from onnx import TensorProto

from control_plane.engine.runtimes.onnx import cache_names
from control_plane.export.graph import MICROSOFT, GraphWriter
from control_plane.export.precision import Int8Products
from control_plane.model_contract.manifest import DecoderShape


class LlamaGraph:
    def __init__(
        self, model: Any, shape: DecoderShape, max_tokens: int, path: Path, *, int8: bool = False
    ) -> None:
        """For `int8`, the model must have been rotated. The shape's KV says whether it is in fp16."""
        self._is_half = shape.kv_item_bytes == 2
        self._model = model
        self._shape = shape
        self._graph = graph = GraphWriter(path)
        self._int8 = Int8Products(graph) if int8 else None
        self._heads: int = model.config.num_attention_heads
        self._lanes = range(shape.chunk_lanes + 1)
        # The checkpoint's own module makes the tables, so every static RoPE scaling carries over.
        cos, sin = model.model.rotary_emb(torch.zeros(1), torch.arange(max_tokens)[None])
        self._rotary = [self._narrow_weight(table[0, :, : shape.head_size // 2]) for table in (cos, sin)]
        self._one_sequence = graph.integers([1, -1, self._heads * shape.head_size])
        self._flat_shape = graph.integers([-1, self._heads * shape.head_size])

    def write(self) -> None:
        graph, body = self._graph, self._model.model
        self._declare_inputs()
        residual = self._widened(
            graph.node("Gather", [self._narrow_weight(body.embed_tokens.weight), "input_ids"])
        )
        normed = self._narrowed(self._norm(residual, body.layers[0].input_layernorm))
        next_norms = [layer.input_layernorm for layer in body.layers[1:]] + [body.norm]
        for index, (layer, next_norm) in enumerate(zip(body.layers, next_norms, strict=True)):
            rows = "attention_rows"
            if next_norm is body.norm:
                # Once the last keys and values are cached, only rows that yield a token matter.
                rows = graph.node("Gather", [rows, "logit_rows"])
                residual = graph.node("Gather", [residual, "logit_rows"])
            attended = graph.node("Gather", [self._attention(index, layer.self_attn, normed), rows])
            projected = self._linear(attended, layer.self_attn.o_proj, normed=False)
            normed, residual = self._add_and_norm(projected, residual, layer.post_attention_layernorm)
            normed, residual = self._add_and_norm(self._mlp(layer.mlp, normed), residual, next_norm)
        logits = graph.output("logits", ["logit_rows", self._shape.vocabulary])
        graph.node("Identity", [self._widened(self._linear(normed, self._model.lm_head))], [logits])
        graph.save()

    def _declare_inputs(self) -> None:
        graph, shape = self._graph, self._shape
        cache_type = TensorProto.FLOAT16 if self._is_half else TensorProto.FLOAT
        graph.input("input_ids", TensorProto.INT64, ["tokens"])
        graph.input("attention_rows", TensorProto.INT64, ["tokens"])
        graph.input("logit_rows", TensorProto.INT64, ["logit_rows"])
        for lane in self._lanes:
            slots = f"slots_{lane}"
            graph.input(f"rows.{lane}", TensorProto.INT64, [slots, f"tokens_{lane}"])
            graph.input(f"last_positions.{lane}", TensorProto.INT32, [slots])
            graph.input(f"counts.{lane}", TensorProto.INT32, [slots])
            graph.input(f"longest.{lane}", TensorProto.INT32, [1])
            cache_shape: list[int | str] = [slots, shape.kv_heads, "slot_tokens", shape.head_size]
            for name in cache_names(lane, shape.layers):
                graph.input(f"past.{name}", cache_type, cache_shape)
                graph.output(f"present.{name}", cache_shape, cache_type)

    def _attention(self, index: int, attention: Any, normed: str) -> str:
        graph = self._graph
        packed = self._linear(normed, attention.q_proj, attention.k_proj, attention.v_proj)
        if hasattr(attention, "q_norm"):
            packed = self._norm_heads(packed, attention)
        # Qwen sets a window for each layer, and Mistral one for all. Llama ignores one in its config.
        holder = attention.config if attention.config.model_type == "mistral" else attention
        window = getattr(holder, "sliding_window", None)
        outputs = []
        for lane in self._lanes:
            caches = cache_names(lane, self._shape.layers)[2 * index : 2 * index + 2]
            inputs = [
                graph.node("Gather", [packed, f"rows.{lane}"]),
                *["", ""],  # keys and values are packed with the queries
                *(f"past.{name}" for name in caches),
                f"last_positions.{lane}",
                f"longest.{lane}",
                *self._rotary,
                *[""] * 7,  # optional inputs, up to query_seqlens
                f"counts.{lane}",
            ]
            attended = graph.node(
                "GroupQueryAttention",
                inputs,
                [graph.fresh_name("attended"), *(f"present.{name}" for name in caches)],
                domain=MICROSOFT,
                num_heads=self._heads,
                kv_num_heads=self._shape.kv_heads,
                do_rotary=1,
                local_window_size=window or -1,
            )
            # A chunk's lane is one sequence already.
            outputs.append(attended if lane else graph.node("Reshape", [attended, self._one_sequence]))
        return graph.node("Reshape", [graph.node("Concat", outputs, axis=1), self._flat_shape])

    def _norm_heads(self, packed: str, attention: Any) -> str:
        """Qwen3 normalizes each head of the queries and of the keys."""
        graph, size = self._graph, self._shape.head_size
        widths = [heads * size for heads in (self._heads, self._shape.kv_heads, self._shape.kv_heads)]
        parts = [graph.fresh_name(role) for role in ("queries", "keys", "values")]
        graph.node("Split", [packed, graph.integers(widths)], parts, axis=1)
        for index, norm in enumerate((attention.q_norm, attention.k_norm)):
            heads = graph.node("Reshape", [parts[index], graph.integers([-1, size])])
            parts[index] = graph.node(
                "Reshape",
                [self._narrowed(self._norm(self._widened(heads), norm)), graph.integers([-1, widths[index]])],
            )
        return graph.node("Concat", parts, axis=1)

    def _norm(self, source: str, norm: Any) -> str:
        weight = self._graph.parameter(norm.weight)
        return self._graph.node(
            "SimplifiedLayerNormalization", [source, weight], epsilon=norm.variance_epsilon
        )

    def _mlp(self, mlp: Any, normed: str) -> str:
        # QuickGelu with an alpha of 1 is SiLU.
        gate = self._graph.node(
            "QuickGelu", [self._linear(normed, mlp.gate_proj)], domain=MICROSOFT, alpha=1.0
        )
        return self._linear(
            self._graph.node("Mul", [gate, self._linear(normed, mlp.up_proj)]), mlp.down_proj, normed=False
        )

    def _add_and_norm(self, update: str, residual: str, norm: Any) -> tuple[str, str]:
        graph = self._graph
        total = graph.fresh_name("residual")
        normed = graph.node(
            "SkipSimplifiedLayerNormalization",
            [self._widened(update), residual, self._graph.parameter(norm.weight)],
            [graph.fresh_name("normed"), "", "", total],
            domain=MICROSOFT,
            epsilon=norm.variance_epsilon,
        )
        return self._narrowed(normed), total

    def _linear(self, source: str, *layers: Any, normed: bool = True) -> str:
        """Several layers over one input become one product."""
        weight = torch.cat([layer.weight for layer in layers]).T
        if self._int8:
            multiply = self._int8.of_unit_rows if normed else self._int8.of_any_rows
            product = multiply(source, weight.detach().contiguous().numpy())
        else:
            product = self._graph.node("MatMul", [source, self._narrow_weight(weight)])
        if layers[0].bias is None:
            return product
        return self._graph.node(
            "Add", [product, self._narrow_weight(torch.cat([layer.bias for layer in layers]))]
        )

    def _widened(self, source: str) -> str:
        """Some models' residuals come near the limit of fp16, so they and the norms stay in fp32."""
        return self._graph.node("Cast", [source], to=TensorProto.FLOAT) if self._is_half else source

    def _narrowed(self, source: str) -> str:
        return self._graph.node("Cast", [source], to=TensorProto.FLOAT16) if self._is_half else source

    def _narrow_weight(self, tensor: Any) -> str:
        if not self._is_half:
            return self._graph.parameter(tensor)
        return self._graph.weight(tensor.detach().half().contiguous().numpy())


def rotate(model: Any) -> None:
    """Turns a decoder into one with the same logits, whose hidden states have no outlying channels.

    An RMS norm without weights commutes with a rotation, so the rotation folds into the layers around it
    and costs nothing at run time. The idea is QuaRot's (arXiv 2404.00456).
    """
    size, body = model.config.hidden_size, model.model
    rotation = torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(0)))[0]

    def read_rotated(norm: Any, *layers: Any) -> None:
        for layer in layers:
            layer.weight = torch.nn.Parameter((layer.weight * norm.weight) @ rotation)
        norm.weight.fill_(1)

    def write_rotated(layer: Any) -> None:
        layer.weight.copy_(rotation.T @ layer.weight)
        if layer.bias is not None:
            layer.bias.copy_(layer.bias @ rotation)

    with torch.no_grad():
        # The head comes first, since it may share its weights with the embeddings.
        read_rotated(body.norm, model.lm_head)
        body.embed_tokens.weight.copy_(body.embed_tokens.weight @ rotation)
        for layer in body.layers:
            attention, mlp = layer.self_attn, layer.mlp
            read_rotated(layer.input_layernorm, attention.q_proj, attention.k_proj, attention.v_proj)
            write_rotated(attention.o_proj)
            read_rotated(layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
            write_rotated(mlp.down_proj)
