"""How one request is sent and timed, over KServe's protocols."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from operator import attrgetter
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2

from control_plane.load.kserve_http import HttpPool, http_request
from control_plane.model_contract.error_tags import ErrorTag, split_tag
from control_plane.scheduling.sla import time_per_token_s

_SERVICE = "/inference.GRPCInferenceService/"
Metadata = tuple[tuple[str, str], ...]
# The gateway's refusals for load. Their status is also that of a quota, or of too large a request.
SHED_TAGS = (ErrorTag.WOULD_MISS, ErrorTag.QUEUE_FULL)


@dataclass(slots=True)
class Outcome:
    """Instants are on the `time.perf_counter` clock."""

    scheduled_at: float
    class_index: int = 0
    sent_at: float | None = None
    first_at: float | None = None
    last_at: float = 0.0
    tokens: int = 0
    longest_gap_s: float = 0.0
    finished: bool = False
    error: str | None = None
    steps: list[list[float]] = field(default_factory=list)

    def as_tuple(self) -> tuple[Any, ...]:
        return _FIELDS(self)

    @property
    def failure(self) -> str | None:
        """An error other than the gateway's shedding."""
        return self.error if self.error and split_tag(self.error)[1] not in SHED_TAGS else None

    @property
    def prefill_s(self) -> float:
        """Of the steps up to its first token."""
        return sum(step[1] for step in self.steps[: len(self.steps) - self.tokens + 1])

    def saw_output(self, tokens: int) -> None:
        now = time.perf_counter()
        if self.first_at is None:
            self.first_at = now
        else:
            self.longest_gap_s = max(self.longest_gap_s, now - self.last_at)
        self.last_at = now
        self.tokens += tokens

    def end_stream(self, expected_tokens: int) -> None:
        if self.first_at is None:
            self.saw_output(0)
        self.finished = self.tokens >= expected_tokens
        if not self.finished:
            self.error = f"the stream ended after {self.tokens} of {expected_tokens} tokens"

    @property
    def first_output_s(self) -> float:
        """TTFT, or the latency of a model that answers once. Infinite unless the request succeeded."""
        return self.first_at - self.scheduled_at if self.finished and self.first_at else np.inf

    @property
    def tpot_s(self) -> float:
        if not self.finished or not self.first_at:
            return np.inf
        return time_per_token_s(self.last_at - self.first_at, self.tokens)


_FIELDS = attrgetter(*(own.name for own in fields(Outcome)))
# A gRPC channel, an `HttpPool`, or for a URL, an HTTP session.
Connection = Any
# Sends one request. It may return the call that is due once it has ended: the next step of its sequence.
Call = Callable[[Connection, Outcome], Awaitable["Call | None"]]


async def no_request(channel: Connection, outcome: Outcome) -> None:
    """Takes the place in a schedule of a step that follows an answer, and has no time of its own."""


async def attempt(call: Call, channel: Connection, outcome: Outcome) -> Call | None:
    try:
        return await call(channel, outcome)
    except grpc.aio.AioRpcError as error:
        outcome.error = f"{error.code().name}: {error.details()}"
        return None


@dataclass(frozen=True, slots=True)
class Message:
    """A request, encoded before a run so that the driver has little to do during it."""

    encoded: bytes
    streams: bool = False
    expected_tokens: int = 0


@dataclass(eq=False)
class UnaryCall:
    """For a model that answers once. Only this call can go over HTTP, or to another process."""

    encoded: bytes
    metadata: Metadata
    class_index: int

    @cached_property
    def over_http(self) -> bytes:
        return http_request(self.encoded, self.metadata)

    async def __call__(self, channel: Connection, outcome: Outcome) -> None:
        outcome.class_index = self.class_index
        if isinstance(channel, HttpPool):
            outcome.error = await channel.send(self.over_http)
        else:
            await channel.unary_unary(_SERVICE + "ModelInfer")(self.encoded, metadata=self.metadata)
        if not outcome.error:
            outcome.saw_output(1)
            outcome.finished = True


def call_for(message: Message, metadata: Metadata = (), class_index: int = 0) -> Call:
    async def streaming(channel: grpc.aio.Channel, outcome: Outcome) -> None:
        outcome.class_index = class_index
        # A stream to a request, because cancelling a stream cancels everything on it.
        stream = channel.stream_stream(
            _SERVICE + "ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )(iter([message.encoded]), metadata=metadata)
        try:
            async for response in stream:
                if response.error_message:
                    outcome.error = response.error_message
                    return
                _record(response.infer_response, outcome)
        finally:
            stream.cancel()
        outcome.end_stream(message.expected_tokens)

    return streaming if message.streams else UnaryCall(message.encoded, metadata, class_index)


def _record(response: Any, outcome: Outcome) -> None:
    tokens = 1
    for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True):
        if tensor.name == "num_output_tokens":
            tokens = int.from_bytes(raw[:4], "little")
        elif tensor.name == "steps" and tensor.datatype == "FP64":
            outcome.steps = np.frombuffer(raw).reshape(tuple(tensor.shape)).tolist()
    if response.outputs:
        outcome.saw_output(tokens)
