"""KServe v2 over gRPC, with health and reflection."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NoReturn, Protocol

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from tritonclient.grpc import service_pb2

from control_plane.gateway import control, kserve
from control_plane.gateway.auth import Tenant
from control_plane.gateway.errors import Invalid, RequestError, as_request_error
from control_plane.gateway.frontends.http import Table
from control_plane.gateway.pipeline.pipeline import Pipeline
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.tensors import InferRequest
from control_plane.gateway.upstreams.triton import SERVICE

# Past this many unanswered requests, a stream is not read until some are answered.
MAX_OPEN_ON_A_STREAM = 4096
Context = Any
_FINAL = "triton_final_response"


class Service(Protocol):
    """Another service on the gateway's gRPC port. Its descriptor is in protobuf's default pool."""

    name: str
    handlers: dict[str, grpc.RpcMethodHandler]

    def routes(self) -> Table:
        """For the HTTP port."""

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        """Each runs for as long as the gateway does."""

    async def drain(self) -> None:
        """Ends its work, while Triton is still there."""


def grpc_server(pipeline: Pipeline, service: Service) -> grpc.aio.Server:
    front = _Front(pipeline)
    handlers = {
        method.name: grpc.unary_unary_rpc_method_handler(functools.partial(front.control, method.name))
        for method in SERVICE.methods
    }
    handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(front.infer)
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(front.stream)
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", pipeline.config.file.limits.max_body),
            ("grpc.max_send_message_length", -1),
            # Or a second gateway on the same port would silently take half the calls.
            ("grpc.so_reuseport", 0),
            # gRPC's own queue would cancel part of a large burst before the gateway saw it.
            ("grpc.server.max_pending_requests", 100_000),
            ("grpc.server.max_pending_requests_hard_limit", 100_000),
        ]
    )
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.name, service.handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(_Health(pipeline, service.name), server)
    reflection.enable_server_reflection(
        [SERVICE.full_name, service.name, health.SERVICE_NAME, reflection.SERVICE_NAME], server
    )
    return server


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    def __init__(self, pipeline: Pipeline, other_service: str) -> None:
        self._pipeline, self._other_service = pipeline, other_service

    async def Check(self, request: Any, context: Context) -> Any:
        if request.service not in ("", SERVICE.full_name, self._other_service):
            await context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        statuses = health_pb2.HealthCheckResponse
        return statuses(
            status=statuses.SERVING if await control.is_ready(self._pipeline) else statuses.NOT_SERVING
        )


class _Front:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def control(self, method: str, request: bytes, context: Context) -> bytes:
        try:
            control.authorize(self._pipeline, method, dict(context.invocation_metadata()))
            return await control.forward(self._pipeline, method, request)
        except RequestError as error:
            await _abort(context, error)

    async def infer(self, raw: bytes, context: Context) -> bytes:
        arrived_at, headers = time.monotonic(), dict(context.invocation_metadata())
        try:
            tenant = self._tenant(headers)
            request = _parse(self._pipeline, raw, tenant)
            with await kserve.submit(
                self._pipeline,
                request,
                tenant,
                headers,
                arrived_at,
                streaming_hint="ModelStreamInfer",
                timeout_s=context.time_remaining(),
            ) as reply:
                (event,) = await reply.collect()
        except RequestError as error:
            await _abort(context, error)
        metadata = tuple(reply.headers.items())
        # Initial metadata costs a write of its own, so it is sent only where there is something to tell.
        if self._pipeline.cache or reply.flight.source.model != request.model_name:
            await context.send_initial_metadata(metadata)
        context.set_trailing_metadata(metadata)
        return bytes(kserve.response_for(request.id, event).SerializeToString())

    async def stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        headers = dict(context.invocation_metadata())
        try:
            await _Stream(self._pipeline, context, self._tenant(headers), headers).serve(requests)
        except RequestError as error:
            await _abort(context, error)

    def _tenant(self, headers: dict[str, str]) -> Tenant:
        try:
            return self._pipeline.callers.tenant(headers)
        except RequestError as error:
            raise self._pipeline.turned_away(error, None, None, "") from None


class _Stream:
    """As in Triton, an error ends only its own request, and models that answer once do so in order."""

    def __init__(self, pipeline: Pipeline, context: Context, tenant: Tenant, headers: dict[str, str]) -> None:
        self._pipeline, self._context, self._tenant, self._headers = pipeline, context, tenant, headers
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
        except ExceptionGroup as errors:
            raise as_request_error(errors.exceptions[0]) from None

    async def _begin(self, raw: bytes, group: asyncio.TaskGroup) -> None:
        """Requests are submitted here, one after another, so that they are queued in the order sent."""
        request, reply = service_pb2.ModelInferRequest(), None
        try:
            request = _parse(self._pipeline, raw, self._tenant)
            # A stream can outlast its key.
            self._tenant = self._pipeline.callers.tenant(self._headers)
            reply = await kserve.submit(
                self._pipeline,
                request,
                self._tenant,
                self._headers,
                time.monotonic(),
                streaming_hint=None,
                timeout_s=self._context.time_remaining(),
            )
        except RequestError as error:
            # Its traceback would keep the whole request alive until the error is written.
            outcome: Reply | RequestError = error.with_traceback(None)
        else:
            outcome = reply
        model = self._pipeline.catalog.models.get(request.model_name)
        in_order = not (model and model.info.decoupled)
        task = group.create_task(self._answer(request.id, outcome, self._last_in_order if in_order else None))
        if in_order:
            self._last_in_order = task
        # A task that is cancelled before its first step runs none of its own clean-up.
        task.add_done_callback(lambda _: self._done(reply))

    def _done(self, reply: Reply | None) -> None:
        self._room.release()
        if reply:
            reply.close()

    async def _answer(
        self, request_id: str, outcome: Reply | RequestError, after: asyncio.Task[None] | None
    ) -> None:
        if after and not after.done():
            await asyncio.wait([after])
        del after  # or each task would keep all those before it alive
        try:
            if isinstance(outcome, RequestError):
                raise outcome
            async for event in outcome:
                message = service_pb2.ModelStreamInferResponse(
                    infer_response=kserve.response_for(request_id, event)
                )
                # Triton marks the answers of a stream, but not those of the unary calls made to it.
                if _FINAL not in message.infer_response.parameters:
                    message.infer_response.parameters[_FINAL].bool_param = True
                # A stream's metadata cannot speak for each of its requests.
                if outcome.cache != "miss":
                    message.infer_response.parameters["x-headway-cache"].string_param = outcome.cache
                await self._write(message, outcome)
        except RequestError as error:
            if self._ends_on_error:
                raise
            retry = f" (retry after {error.retry_after} s)" if error.retry_after else ""
            message = service_pb2.ModelStreamInferResponse(
                error_message=f"{error.grpc_code.name}: {error}{retry}"
            )
            message.infer_response.id = request_id
            message.infer_response.parameters[_FINAL].bool_param = True
            await self._write(message, None)

    async def _write(self, message: Any, reply: Reply | None) -> None:
        async with self._writing:
            if not self._has_written and reply:
                await self._context.send_initial_metadata(tuple(reply.headers.items()))
            self._has_written = True
            await self._context.write(message.SerializeToString())


def _parse(pipeline: Pipeline, raw: bytes, tenant: Tenant) -> InferRequest:
    try:
        return service_pb2.ModelInferRequest.FromString(raw)
    except DecodeError:
        raise pipeline.turned_away(
            Invalid("the request is not a valid ModelInferRequest"), tenant, None, ""
        ) from None


async def _abort(context: Context, error: RequestError) -> NoReturn:
    metadata = (("retry-after", error.retry_after),) if error.retry_after else ()
    await context.abort(error.grpc_code, str(error), metadata)
    raise AssertionError("abort does not return")
