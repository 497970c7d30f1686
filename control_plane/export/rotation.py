"""Turns a decoder into one with the same logits, whose hidden states have no outlying channels.

An RMS norm without weights commutes with a rotation, so the rotation folds into the layers around it and
costs nothing at run time. The idea is QuaRot's (arXiv 2404.00456).
"""

from typing import Any

import torch


def rotate(model: Any) -> None:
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
