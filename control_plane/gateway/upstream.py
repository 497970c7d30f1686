"""The gRPC connection to Triton. Requests and responses cross it as bytes."""

from collections.abc import Callable
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from control_plane.gateway.errors import Failed
from control_plane.triton.connection import CHANNEL_OPTIONS

SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
Metadata = tuple[tuple[str, str], ...]
CONTROL_TIMEOUT_S = 10
_LOAD_TIMEOUT_S = 600
# Asks Triton to end a stream with the error's status, in place of a message without a code.
_STATUS_ON_ERROR: Metadata = (("triton_grpc_error", "true"),)


class Upstream:
    def __init__(self, address: str, metrics_url: str | None) -> None:
        self._connect(address, metrics_url)

    async def move_to(self, address: str, metrics_url: str | None) -> None:
        earlier = self._channel
        self._connect(address, metrics_url)
        await earlier.close(grace=1)

    async def close(self) -> None:
        await self._channel.close()

    async def forward(self, method: str, request: bytes) -> bytes:
        timeout_s = _LOAD_TIMEOUT_S if method.startswith("RepositoryModel") else CONTROL_TIMEOUT_S
        return bytes(
            await self._channel.unary_unary(f"/{SERVICE.full_name}/{method}")(request, timeout=timeout_s)
        )

    async def ask(self, method: str, **fields: Any) -> Any:
        """Calls a method other than inference, by its request's fields."""
        described = SERVICE.methods_by_name[method]
        request = getattr(service_pb2, described.input_type.name)(**fields)
        response = await self.forward(method, request.SerializeToString())
        return getattr(service_pb2, described.output_type.name).FromString(response)

    async def infer(self, request: bytes, metadata: Metadata) -> bytes:
        response: bytes = await self._infer(request, metadata=metadata)
        return response

    async def stream(self, request: bytes, metadata: Metadata, on_response: Callable[[Any], None]) -> None:
        """A stream to a request, because cancelling a stream cancels everything on it."""
        call = self._stream(iter([request]), metadata=metadata + _STATUS_ON_ERROR)
        try:
            async for message in call:
                if message.error_message:
                    raise Failed(message.error_message)
                on_response(message.infer_response)
        finally:
            call.cancel()

    def _connect(self, address: str, metrics_url: str | None) -> None:
        self.address, self.metrics_url = address, metrics_url
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._infer = self._channel.unary_unary(f"/{SERVICE.full_name}/ModelInfer")
        self._stream = self._channel.stream_stream(
            f"/{SERVICE.full_name}/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )
