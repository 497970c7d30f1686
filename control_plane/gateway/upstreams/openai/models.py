"""What a server's list of models says of each."""

import hashlib
from dataclasses import replace

from control_plane.gateway.upstreams.openai.answers import Json
from control_plane.gateway.upstreams.triton_models import model_info
from control_plane.gateway.upstreams.upstream import ModelInfo
from control_plane.triton.configs import parse_config

# With the tensors of Triton's vLLM backend and of Headway's embedder, KServe's clients can call it too.
_GENERATOR = """
model_transaction_policy { decoupled: true }
input [
  { name: "text_input" data_type: TYPE_STRING dims: [1] },
  { name: "stream" data_type: TYPE_BOOL dims: [1] optional: true },
  { name: "sampling_parameters" data_type: TYPE_STRING dims: [1] optional: true },
  { name: "exclude_input_in_output" data_type: TYPE_BOOL dims: [1] optional: true },
  { name: "return_finish_reason" data_type: TYPE_BOOL dims: [1] optional: true },
  { name: "return_num_input_tokens" data_type: TYPE_BOOL dims: [1] optional: true },
  { name: "return_num_output_tokens" data_type: TYPE_BOOL dims: [1] optional: true }
]
output [{ name: "text_output" data_type: TYPE_STRING dims: [-1] }]
"""
_ENCODER = """
max_batch_size: 32
input [{ name: "text" data_type: TYPE_STRING dims: [1] }]
output [{ name: "embedding" data_type: TYPE_FP32 dims: [-1] }]
"""
_ENCODER_REQUESTS = 32
# Clients read these. The other fields change from one answer to the next.
_LISTED = ("root", "parent", "max_model_len", "meta")


def described(card: Json, *, generates: bool, context_tokens: int | None, has_scheduler: bool) -> ModelInfo:
    name, listing = card["id"], {key: card[key] for key in _LISTED if key in card}
    info = replace(
        model_info(name, parse_config(_GENERATOR if generates else _ENCODER, name), ("1",)),
        fingerprint=hashlib.sha256(repr([name, listing]).encode()).hexdigest()[:16],
        passes_through=True,
        listing=listing,
        can_merge=False,
        max_context_tokens=context_tokens,
        preempts=has_scheduler,
        hints="all",
    )
    if generates:
        return info
    return replace(info, parallel_rows=_ENCODER_REQUESTS, limit_rows=2 * _ENCODER_REQUESTS)
