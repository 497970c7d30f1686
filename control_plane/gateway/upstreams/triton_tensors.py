"""A call as the tensors that Triton is sent, and an LLM's response as text, counts and logprobs."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from control_plane.gateway.requests.request import Generation, ResponseChunk, TokenLogprob
from control_plane.gateway.requests.tensors import Tensor, TensorRequest, first_string, unpack_strings
from control_plane.gateway.upstreams.upstream import Call, ModelInfo

# vLLM's backend fails on a null max_tokens, and gives 16 tokens for none.
_TO_THE_CONTEXTS_END = 2**24
_OUTPUT_COUNT = "num_output_tokens"
_REPORTS = ("finish_reason", "num_input_tokens", _OUTPUT_COUNT, "num_cached_tokens")


def tensors_for(call: Call, labels: Mapping[str, str]) -> TensorRequest:
    """The caller's own are left as they are, since another model may be tried with them."""
    model, generation, given = call.model, call.request.generation, call.request.tensors or TensorRequest()
    if not (generation or model.hints):
        return given
    hints = call.hints.parameters() if model.hints == "all" else {model.hints: call.hints.urgency.priority}
    request = replace(given, parameters=given.parameters | (hints if model.hints else {}))
    request.parameters.update(labels)
    if generation:
        request.inputs = [*given.inputs, *_generation_inputs(model, generation, call.request.tensors)]
        if given.outputs and _hides_output_count(call):
            request.outputs = given.outputs | {_OUTPUT_COUNT: {}}
    return request


def _generation_inputs(
    model: ModelInfo, generation: Generation, given: TensorRequest | None
) -> Iterator[Tensor]:
    """Those that the caller did not give."""
    shape, options = model.single_shape, generation.options
    if given is None:
        if generation.token_ids and "input_ids" in model.inputs:
            ids_shape = [*shape("input_ids")[1:], len(generation.token_ids) // 4]
            yield Tensor("input_ids", "INT32", ids_shape, generation.token_ids)
        else:
            yield Tensor.of_strings("text_input", shape("text_input"), [generation.text or b""])
        if model.needs_max_tokens and options["max_tokens"] is None:
            options = options | {"max_tokens": _TO_THE_CONTEXTS_END}
        flags = ["stream", *(f"return_{name}" for name in _REPORTS)]
        flags += ["return_logprobs"] if "logprobs" in options else []
    else:
        # One response does not show how many tokens it holds.
        flags = [] if generation.streams else [f"return_{_OUTPUT_COUNT}"]
    # Without this tensor, vLLM would take the priority for a sampling parameter, and refuse it.
    if given is None or (model.hints == "headway_priority" and given.data("sampling_parameters") is None):
        yield Tensor.of_strings(
            "sampling_parameters", shape("sampling_parameters"), [json.dumps(options).encode()]
        )
    for name in flags:
        if name in model.inputs and not (given and given.flag(name) is not None):
            yield Tensor(name, "BOOL", shape(name), b"\1")


def _hides_output_count(call: Call) -> bool:
    given, flag = call.request.tensors, f"return_{_OUTPUT_COUNT}"
    return bool(given and not call.request.streams and flag in call.model.inputs and given.flag(flag) is None)


def wants_only_text(call: Call) -> bool:
    generation = call.request.generation
    return bool(generation and not call.request.tensors and "logprobs" not in generation.options)


def bundle_in(chunk: ResponseChunk) -> bytes | None:
    """An older engine sends none, and nor does another gateway in Triton's place."""
    texts = (tensor.data or b"" for tensor in chunk.outputs if tensor.name == "text_output")
    return next(iter(unpack_strings(next(texts, b""))[1:]), None)


def generated(chunk: ResponseChunk, call: Call) -> ResponseChunk:
    data = {tensor.name: tensor.data or b"" for tensor in chunk.outputs}
    counts = {name: int.from_bytes(data[name][:4], "little") for name in _REPORTS[1:] if name in data}
    reason = first_string(data.get("finish_reason", b"")).decode(errors="replace")
    hidden = _OUTPUT_COUNT if _hides_output_count(call) else None
    return chunk._replace(
        outputs=[tensor for tensor in chunk.outputs if tensor.name != hidden] if call.request.tensors else (),
        tokens=counts.get(_OUTPUT_COUNT, int(bool(data))),
        text=None
        if call.request.tensors
        else first_string(data.get("text_output", b"")).decode(errors="replace"),
        finish_reason=None if reason in ("", "None") else reason,
        prompt_tokens=counts.get("num_input_tokens"),
        cached_tokens=counts.get("num_cached_tokens", 0),
        logprobs=_logprobs(data["logprobs"], call) if "logprobs" in data and not call.request.tensors else (),
    )


def _logprobs(data: bytes, call: Call) -> list[TokenLogprob]:
    """For each token there is an object by token id, in which the chosen one comes first."""
    assert call.request.generation

    def read(entry: dict[str, Any]) -> TokenLogprob:
        text = bytes(entry.get("bytes") or (entry["decoded_token"] or "").encode(errors="replace"))
        return TokenLogprob(text, entry["logprob"])

    count, tokens = call.request.generation.options["logprobs"], []
    for entries in json.loads(first_string(data)) or ():
        chosen, *_ = every = list(map(read, entries.values()))
        tokens.append(chosen._replace(likeliest=sorted(every, key=lambda one: -one.logprob)[:count]))
    return tokens
