"""The gRPC connection to one Triton. Requests and responses cross it as bytes."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from control_plane.gateway.errors import Failed, Unavailable
from control_plane.triton.connection import Address

SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
Metadata = tuple[tuple[str, str], ...]
CONTROL_TIMEOUT_S = 10
_LOAD_TIMEOUT_S = 600
# Asks Triton to end a stream with the error's status, in place of a message without a code.
_STATUS_ON_ERROR: Metadata = (("triton_grpc_error", "true"),)


class Upstream:
    def __init__(self, address: Address) -> None:
        self._channel = address.channel()
        self._infer = self._channel.unary_unary(f"/{SERVICE.full_name}/ModelInfer")
        self._stream = self._channel.stream_stream(
            f"/{SERVICE.full_name}/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )
        self._calls: dict[Any, object] = {}

    async def close(self) -> None:
        self.abandon(lambda _: True)
        await self._channel.close()

    def abandon(self, chosen: Callable[[Any], bool]) -> None:
        """Ends open calls with `Unavailable`, by the tag that each was given."""
        for call in [call for call, tag in self._calls.items() if chosen(tag)]:
            call.cancel()

    async def forward(self, method: str, request: bytes, timeout_s: float | None = None) -> bytes:
        timeout_s = timeout_s or (
            _LOAD_TIMEOUT_S if method.startswith("RepositoryModel") else CONTROL_TIMEOUT_S
        )
        try:
            call = self._channel.unary_unary(f"/{SERVICE.full_name}/{method}")(request, timeout=timeout_s)
        except grpc.aio.UsageError:
            raise Unavailable("Triton is not available: it is no longer a replica", retry_after_s=1) from None
        with self._open(call, None):
            return bytes(await call)

    async def ask(self, method: str, timeout_s: float | None = None, **fields: Any) -> Any:
        """Calls a method other than inference, by its request's fields."""
        described = SERVICE.methods_by_name[method]
        request = getattr(service_pb2, described.input_type.name)(**fields)
        response = await self.forward(method, request.SerializeToString(), timeout_s)
        return getattr(service_pb2, described.output_type.name).FromString(response)

    async def infer(self, request: bytes, metadata: Metadata, tag: object = None) -> bytes:
        with self._open(call := self._infer(request, metadata=metadata), tag):
            response: bytes = await call
        return response

    async def stream(
        self, request: bytes, metadata: Metadata, on_response: Callable[[Any], None], tag: object = None
    ) -> None:
        """A stream to a request, because cancelling a stream cancels everything on it."""
        with self._open(call := self._stream(iter([request]), metadata=metadata + _STATUS_ON_ERROR), tag):
            async for message in call:
                if message.error_message:
                    raise Failed(message.error_message)
                on_response(message.infer_response)

    @contextmanager
    def _open(self, call: Any, tag: object) -> Iterator[None]:
        self._calls[call] = tag
        try:
            yield
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise Unavailable("Triton is not available: it has stopped answering", retry_after_s=1) from None
        finally:
            del self._calls[call]
            call.cancel()
