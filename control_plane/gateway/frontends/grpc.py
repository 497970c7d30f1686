"""KServe v2 over gRPC, with health and reflection."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection
from tritonclient.grpc import service_pb2

from control_plane.gateway.auth import Arrival
from control_plane.gateway.errors import (
    Invalid,
    NotFound,
    RequestError,
    Shed,
    TooLong,
    as_request_error,
    drop_frames,
)
from control_plane.gateway.frontends.exchange import Routes, too_many_uploads
from control_plane.gateway.frontends.grpc_uploads import GrpcUploads
from control_plane.gateway.frontends.http_server import IDLE_S
from control_plane.gateway.frontends.kserve import control, inference
from control_plane.gateway.gateway import Gateway
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.tensors import TensorRequest
from control_plane.gateway.upstreams import protobuf
from control_plane.gateway.upstreams.protobuf import FINAL_PARAMETER, SERVICE
from control_plane.model_contract.error_tags import ErrorTag, tagged

# Past this many unanswered requests, a stream is not read until some are answered.
MAX_OPEN_ON_A_STREAM = 4096
# A server accepts one call in a turn of the loop. Spread over several, calls cost a third less.
_SERVERS = 8
Context = Any
Read = TypeVar("Read")
# What a write raises once its client has left.
_STREAM_ENDED = grpc.aio.BaseError, asyncio.InvalidStateError


class Service(Protocol):
    """Another service on the gateway's gRPC port. Its descriptor is in protobuf's default pool."""

    name: str
    handlers: dict[str, grpc.RpcMethodHandler]

    def routes(self) -> Routes:
        """For the HTTP port."""

    def background_tasks(self) -> list[Callable[[], Awaitable[None]]]:
        """Each runs for as long as the gateway does."""

    async def drain(self) -> None:
        """Ends its work, while Triton is still there."""


def grpc_servers(gateway: Gateway, service: Service) -> list[grpc.aio.Server]:
    """For one port."""
    front, unary = _Front(gateway), grpc.unary_unary_rpc_method_handler
    kserve = {one.name: front.one_message(unary(partial(front.control, one.name))) for one in SERVICE.methods}
    kserve["ModelInfer"] = grpc.stream_unary_rpc_method_handler(partial(_handle, front.infer))
    kserve["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(partial(_handle, front.stream))
    services = {
        SERVICE.full_name: kserve,
        service.name: {name: front.one_message(handler) for name, handler in service.handlers.items()},
        health.SERVICE_NAME: {"Check": front.one_message(unary(partial(front.check_health, service.name)))},
    }
    return [_server(gateway, services) for _ in range(_SERVERS)]


def _server(gateway: Gateway, services: dict[str, dict[str, grpc.RpcMethodHandler]]) -> grpc.aio.Server:
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", gateway.settings.file.limits.max_body),
            ("grpc.max_send_message_length", -1),
            ("grpc.so_reuseport", 1),
            # Clients connect again by themselves.
            ("grpc.max_connection_idle_ms", 1000 * IDLE_S),
            # gRPC's own queue would cancel part of a large burst before the gateway saw it.
            ("grpc.server.max_pending_requests", 100_000),
            ("grpc.server.max_pending_requests_hard_limit", 100_000),
        ]
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(*one) for one in services.items()])
    reflection.enable_server_reflection([*services, reflection.SERVICE_NAME], server)
    return server


class _Front:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._uploads = gateway, GrpcUploads(gateway, self._refuse_upload)

    def one_message(self, handler: grpc.RpcMethodHandler) -> grpc.RpcMethodHandler:
        """On the wire it is a stream of one, and as that, the gateway reads it where gRPC would."""

        async def answer(_: object, context: Context) -> Any:
            return await (handler.unary_unary or handler.unary_stream)(
                await self._uploads.read(context), context
            )

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(partial(_handle, answer))
        return grpc.stream_unary_rpc_method_handler(partial(_handle, answer))

    async def _refuse_upload(self, context: Context) -> None:
        await _abort(context, self._gateway.pipeline.turned_away(too_many_uploads(), None, ""))

    async def check_health(self, other_service: str, raw: bytes, context: Context) -> bytes:
        try:
            service = health_pb2.HealthCheckRequest.FromString(raw).service
        except DecodeError:
            await _abort(context, Invalid("the request is not a valid HealthCheckRequest"))
        if service not in ("", SERVICE.full_name, other_service):
            await _abort(context, NotFound("unknown service"))
        status = "SERVING" if await self._gateway.is_ready() else "NOT_SERVING"
        return bytes(health_pb2.HealthCheckResponse(status=status).SerializeToString())

    async def control(self, method: str, request: bytes, context: Context) -> bytes:
        try:
            control.authorize(self._gateway, method, dict(context.invocation_metadata()))
            return await control.forward(self._gateway, method, request)
        except Exception as error:
            await _abort(context, as_request_error(error))

    async def infer(self, _: object, context: Context) -> bytes:
        try:
            arrival = _arrival(self._gateway, dict(context.invocation_metadata()), context)
            raw = await self._uploads.read(context)
            name, request = _counting_refusals(self._gateway, arrival, _read_request, raw)
            del raw
            with await inference.submit(self._gateway, arrival, name, request, "ModelStreamInfer") as reply:
                (chunk,) = await reply.collect()
                protobuf.write_response(response := service_pb2.ModelInferResponse(), chunk, request.id)
        except grpc.aio.AbortError:
            raise
        except Exception as error:
            await _abort(context, as_request_error(error))
        metadata = tuple(reply.headers.items())
        # Initial metadata costs a write of its own, so it is sent only where there is something to tell.
        if self._gateway.settings.file.cache or reply.execution.source.model != name:
            await context.send_initial_metadata(metadata)
        context.set_trailing_metadata(metadata)
        return bytes(response.SerializeToString())

    async def stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        headers = dict(context.invocation_metadata())
        try:
            _arrival(self._gateway, headers, context)
            await _Stream(self._gateway, context, headers).serve(requests)
        except RequestError as error:
            await _abort(context, error)


class _Stream:
    """As in Triton, an error ends only its own request, and models that answer once do so in order."""

    def __init__(self, gateway: Gateway, context: Context, headers: dict[str, str]) -> None:
        self._gateway, self._context, self._headers = gateway, context, headers
        self._ends_on_error = headers.get("triton_grpc_error") == "true"
        self._writing = asyncio.Lock()
        self._has_written = False
        self._room = asyncio.Semaphore(MAX_OPEN_ON_A_STREAM)
        self._last_in_order: asyncio.Task[None] | None = None

    async def serve(self, requests: AsyncIterator[bytes]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                async for raw in requests:
                    await self._room.acquire()
                    await self._begin(raw, group)
                    del raw
        except ExceptionGroup as errors:
            raise as_request_error(errors.exceptions[0]) from None

    async def _begin(self, raw: bytes, group: asyncio.TaskGroup) -> None:
        """Requests are submitted here, one after another, so that they are queued in the order sent."""
        name, request, reply = "", TensorRequest(), None
        try:
            message = _counting_refusals(self._gateway, None, protobuf.parse_request, raw)
            request.id = message.id
            # The key is checked for each request, since a stream can outlast it.
            arrival = _arrival(self._gateway, self._headers, self._context)
            name, request = _counting_refusals(self._gateway, arrival, protobuf.read_request, message)
            reply = await inference.submit(self._gateway, arrival, name, request, None)
        except RequestError as error:
            # Neither its traceback nor its tensors are kept alive until the error is written.
            outcome: Reply | RequestError = error.with_traceback(None)
            request = TensorRequest(id=request.id)
        else:
            outcome = reply
        model = self._gateway.catalog.models.get(name)
        in_order = not (model and model.info.streams)
        task = group.create_task(self._answer(request, outcome, self._last_in_order if in_order else None))
        if in_order:
            self._last_in_order = task
        # A task that is cancelled before its first step runs none of its own clean-up.
        task.add_done_callback(lambda _: self._done(reply))

    def _done(self, reply: Reply | None) -> None:
        self._room.release()
        if reply:
            reply.close()

    async def _answer(
        self, request: TensorRequest, outcome: Reply | RequestError, after: asyncio.Task[None] | None
    ) -> None:
        if after and not after.done():
            await asyncio.wait([after])
        del after  # or each task would keep all those before it alive
        try:
            if isinstance(outcome, RequestError):
                raise outcome
            async for _, chunk in outcome:
                message = service_pb2.ModelStreamInferResponse()
                protobuf.write_response(
                    message.infer_response, inference.in_tensors(chunk, request, outcome), request.id
                )
                # Triton marks the answers of a stream, but not those of the unary calls made to it.
                if FINAL_PARAMETER not in message.infer_response.parameters:
                    message.infer_response.parameters[FINAL_PARAMETER].bool_param = True
                # A stream's metadata cannot speak for each of its requests.
                if outcome.cache != "miss":
                    message.infer_response.parameters["x-headway-cache"].string_param = outcome.cache
                if outcome.is_read:
                    # So that it is in the metrics by the time that its client has it.
                    outcome.close()
                await self._write(message, outcome)
        except _STREAM_ENDED:
            raise
        except Exception as failure:
            error = as_request_error(failure)
            if isinstance(outcome, Reply):
                outcome.close(error)
            if self._ends_on_error:
                raise error from None
            retry = f" (retry after {error.retry_after} s)" if error.retry_after else ""
            message = service_pb2.ModelStreamInferResponse(
                error_message=_with_tag(f"{error.grpc_code.name}: {error}{retry}", error)
            )
            message.infer_response.id = request.id
            message.infer_response.parameters[FINAL_PARAMETER].bool_param = True
            await self._write(message, None)

    async def _write(self, message: Any, reply: Reply | None) -> None:
        async with self._writing:
            if not self._has_written and reply:
                await self._context.send_initial_metadata(tuple(reply.headers.items()))
            self._has_written = True
            await self._context.write(message.SerializeToString())


async def _handle(answer: Callable[[Any, Context], Awaitable[Any]], messages: Any, context: Context) -> Any:
    try:
        return await answer(messages, context)
    except grpc.aio.AbortError as abort:
        # The call holds this error, whose frames hold the call and its message.
        drop_frames(abort)
        raise


def _arrival(gateway: Gateway, headers: dict[str, str], context: Context) -> Arrival:
    tenant = _counting_refusals(gateway, None, gateway.settings.auth.tenant, headers)
    return Arrival(tenant, headers, time.monotonic(), context.time_remaining())


def _read_request(raw: bytes) -> tuple[str, TensorRequest]:
    return protobuf.read_request(protobuf.parse_request(raw))


def _counting_refusals(
    gateway: Gateway, arrival: Arrival | None, read: Callable[[Any], Read], given: Any
) -> Read:
    try:
        return read(given)
    except Exception as error:
        raise gateway.pipeline.turned_away(error, arrival.tenant if arrival else None, "") from None


def _with_tag(message: str, error: RequestError) -> str:
    """For these refusals, the status alone does not say why."""
    return tagged(message, ErrorTag(error.reason)) if isinstance(error, Shed | TooLong) else message


async def _abort(context: Context, error: RequestError) -> NoReturn:
    metadata = (("retry-after", error.retry_after),) if error.retry_after else ()
    drop_frames(error)
    await context.abort(error.grpc_code, _with_tag(str(error), error), metadata)
    raise AssertionError("abort does not return")
