"""Writes a model for Triton's vLLM backend, which fetches the weights itself."""

import json
from importlib.resources import files
from pathlib import Path

from control_plane.errors import BadInput, HeadwayError
from control_plane.export.checkpoint import fetch, read_json, resolve
from control_plane.files import write_atomically
from control_plane.triton.configs import CONFIG_FILE, is_vllm
from control_plane.triton.repository import Repository

# With CUDA's own needs on top, this leaves a fifth of each GPU free.
_GPU_MEMORY_SHARE = 0.78
# vLLM does not start unless a whole context fits in its KV cache, and many models state one of 128k.
DEFAULT_CONTEXT_TOKENS = 8192
_CONFIG = """\
# A large LLM on Triton's vLLM backend. Its engine's arguments are in 1/model.json.
# Headway loads it through 1/model.py, which wraps that backend to pass priority on and to read the last
# three parameters below.
backend: "vllm"
max_batch_size: 0
model_transaction_policy {{ decoupled: true }}
# vLLM takes the GPUs that it needs by itself.
instance_group [{{ count: 1 kind: KIND_MODEL }}]

input [
  {{ name: "text_input" data_type: TYPE_STRING dims: [1] }},
  {{ name: "stream" data_type: TYPE_BOOL dims: [1] optional: true }},
  {{ name: "sampling_parameters" data_type: TYPE_STRING dims: [1] optional: true }},
  {{ name: "exclude_input_in_output" data_type: TYPE_BOOL dims: [1] optional: true }},
  {{ name: "return_finish_reason" data_type: TYPE_BOOL dims: [1] optional: true }},
  {{ name: "return_logprobs" data_type: TYPE_BOOL dims: [1] optional: true }},
  {{ name: "return_num_input_tokens" data_type: TYPE_BOOL dims: [1] optional: true }},
  {{ name: "return_num_output_tokens" data_type: TYPE_BOOL dims: [1] optional: true }}
]
output [
  {{ name: "text_output" data_type: TYPE_STRING dims: [-1] }},
  {{ name: "finish_reason" data_type: TYPE_STRING dims: [-1] }},
  {{ name: "logprobs" data_type: TYPE_STRING dims: [-1] }},
  {{ name: "num_input_tokens" data_type: TYPE_UINT32 dims: [1] }},
  {{ name: "num_output_tokens" data_type: TYPE_UINT32 dims: [-1] }}
]

parameters {{ key: "checkpoint" value {{ string_value: {checkpoint} }} }}
parameters {{ key: "wrapper" value {{ string_value: "vllm" }} }}
parameters {{ key: "max_num_seqs" value {{ string_value: "128" }} }}
parameters {{ key: "max_num_batched_tokens" value {{ string_value: "2048" }} }}
parameters {{ key: "max_context_tokens" value {{ string_value: "{context_tokens}" }} }}
"""


def write_vllm_model(
    repository: Repository,
    model: str,
    checkpoint: str,
    tensor_parallel: int,
    pipeline_parallel: int,
    max_context_tokens: int | None = None,
) -> Path:
    checkpoint, folder = resolve(checkpoint), repository.root / model
    if model in repository.models():
        kind = (
            "a vLLM model, whose 1/model.json you can edit" if is_vllm(repository.config(model)) else "taken"
        )
        raise BadInput(f"'{model}' is {kind}, and is left alone: use another --name")
    context_tokens = _context_tokens(checkpoint, max_context_tokens)
    arguments = {
        "model": checkpoint,
        "tensor_parallel_size": tensor_parallel,
        "pipeline_parallel_size": pipeline_parallel,
        "gpu_memory_utilization": _GPU_MEMORY_SHARE,
        "max_model_len": context_tokens,
        "max_num_seqs": 128,
        "max_num_batched_tokens": 2048,
        "enable_chunked_prefill": True,
        "scheduling_policy": "priority",
    }
    write_atomically(
        folder / CONFIG_FILE,
        _CONFIG.format(checkpoint=json.dumps(checkpoint, ensure_ascii=False), context_tokens=context_tokens),
    )
    write_atomically(folder / "1/model.json", json.dumps(arguments, indent=2) + "\n")
    write_atomically(
        folder / "1/model.py", (files("control_plane.engine.triton_models") / "vllm_model.py").read_text()
    )
    return folder / "1"


def _context_tokens(checkpoint: str, asked: int | None) -> int:
    try:
        config = read_json(fetch(checkpoint, weights=False) / "config.json", {})
    except HeadwayError:
        # The weights may be within reach only where it is served. vLLM checks the length there.
        return asked or DEFAULT_CONTEXT_TOKENS
    own = config.get("text_config", config).get("max_position_embeddings")
    # With its positions scaled, a model may take more than it states.
    if asked and own and asked > own and not config.get("rope_scaling"):
        raise BadInput(f"--max-context-tokens: {checkpoint} takes at most {own:,}")
    return asked or min(own or DEFAULT_CONTEXT_TOKENS, DEFAULT_CONTEXT_TOKENS)
