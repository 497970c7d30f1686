"""How one request is made and timed, over KServe's gRPC protocol."""

import json
import struct
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from control_plane.load.schedule import Schedule
from control_plane.load.texts import TextMaker

_SERVICE = "/inference.GRPCInferenceService/"
Metadata = tuple[tuple[str, str], ...]


@dataclass(slots=True)
class Outcome:
    """Instants are on the `time.perf_counter` clock."""

    scheduled_at: float
    sent_at: float | None = None
    first_at: float | None = None
    last_at: float = 0.0
    tokens: int = 0
    longest_gap_s: float = 0.0
    finished: bool = False
    error: str | None = None
    steps: list[list[float]] = field(default_factory=list)

    def saw_output(self, tokens: int) -> None:
        now = time.perf_counter()
        if self.first_at is None:
            self.first_at = now
        else:
            self.longest_gap_s = max(self.longest_gap_s, now - self.last_at)
        self.last_at = now
        self.tokens += tokens

    @property
    def first_output_s(self) -> float:
        """TTFT, or the latency of a model that answers once. Infinite unless the request succeeded."""
        return self.first_at - self.scheduled_at if self.finished and self.first_at else np.inf

    @property
    def tpot_s(self) -> float:
        if not self.finished or not self.first_at:
            return np.inf
        return (self.last_at - self.first_at) / max(self.tokens - 1, 1)


Call = Callable[[grpc.aio.Channel, Outcome], Awaitable[None]]


def embedding_calls(
    model: str, schedule: Schedule, texts: TextMaker, random: np.random.Generator, metadata: Metadata = ()
) -> list[Call]:
    return [
        unary_call(encode_request(model, {"text": texts.make(tokens, random)}, shape=[1, 1]), metadata)
        for tokens in schedule.prompt_tokens.tolist()
    ]


def generation_calls(
    model: str,
    schedule: Schedule,
    texts: TextMaker,
    random: np.random.Generator,
    metadata: Metadata = (),
    *,
    record_steps: bool = False,
) -> list[Call]:
    calls = []
    for prompt, output in zip(schedule.prompt_tokens.tolist(), schedule.output_tokens.tolist(), strict=True):
        inputs: dict[str, str | bool] = {
            "text_input": texts.make(prompt, random),
            "sampling_parameters": json.dumps({"max_tokens": output, "temperature": 0, "ignore_eos": True}),
            "stream": True,
            "return_num_output_tokens": True,
        }
        if record_steps:
            inputs["return_steps"] = True
        calls.append(_streaming_call(encode_request(model, inputs, shape=[1]), output, metadata))
    return calls


def encode_request(model: str, inputs: dict[str, str | bool], shape: Sequence[int]) -> bytes:
    """Requests are encoded before a run, so that the driver has little to do during it."""
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, value in inputs.items():
        request.inputs.add(name=name, datatype="BOOL" if isinstance(value, bool) else "BYTES", shape=shape)
        if isinstance(value, bool):
            request.raw_input_contents.append(bytes([value]))
        else:
            request.raw_input_contents.append(struct.pack("<I", len(value.encode())) + value.encode())
    return bytes(request.SerializeToString())


def unary_call(request: bytes, metadata: Metadata = ()) -> Call:
    async def call(channel: grpc.aio.Channel, outcome: Outcome) -> None:
        await channel.unary_unary(_SERVICE + "ModelInfer")(request, metadata=metadata)
        outcome.saw_output(1)
        outcome.finished = True

    return call


def _streaming_call(request: bytes, expected_tokens: int, metadata: Metadata) -> Call:
    async def call(channel: grpc.aio.Channel, outcome: Outcome) -> None:
        # A stream to a request, because cancelling a stream cancels everything on it.
        stream = channel.stream_stream(
            _SERVICE + "ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )(iter([request]), metadata=metadata)
        try:
            async for message in stream:
                if message.error_message:
                    outcome.error = message.error_message
                    return
                _record(message.infer_response, outcome)
        finally:
            stream.cancel()
        outcome.finished = outcome.tokens >= expected_tokens
        if not outcome.finished:
            outcome.error = f"the stream ended after {outcome.tokens} of {expected_tokens} tokens"

    return call


def _record(response: Any, outcome: Outcome) -> None:
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if tensor.name == "num_output_tokens":
            outcome.saw_output(int.from_bytes(raw, "little"))
        elif tensor.name == "steps":
            outcome.steps = np.frombuffer(raw).reshape(tuple(tensor.shape)).tolist()
