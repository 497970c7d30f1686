"""A Triton as an upstream. It is reached by gRPC alone, so one address is enough."""

import asyncio
import re
import secrets
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import grpc
from tritonclient.grpc import service_pb2

from control_plane.gateway import errors
from control_plane.gateway.errors import Code, Failed, RequestError, Unavailable
from control_plane.gateway.requests.request import Generation, ResponseChunk, SubRequest
from control_plane.gateway.requests.tensors import Tensor, TensorRequest
from control_plane.gateway.upstreams import protobuf
from control_plane.gateway.upstreams.protobuf import FINAL_PARAMETER, SERVICE
from control_plane.gateway.upstreams.triton_bundles import BundleReader
from control_plane.gateway.upstreams.triton_models import model_info
from control_plane.gateway.upstreams.triton_tensors import bundle_in, generated, tensors_for, wants_only_text
from control_plane.gateway.upstreams.upstream import Call, Metadata, ModelInfo, Upstream
from control_plane.model_contract.error_tags import ErrorTag, split_tag
from control_plane.model_contract.hints import BUNDLE, CANCEL, NAME, Adjustment, SchedulingHints
from control_plane.triton.configs import ModelConfig, config_json, instance_count
from control_plane.triton.connection import Address, model_error

_CONTROL_TIMEOUT_S, _LOAD_TIMEOUT_S = 10, 600
_STATISTICS_POLL_S = 0.25
_CANCEL_GRACE_S = 2.0
# About the memory of a chunk without its text, which the limits on caches and slow readers count.
_CHUNK_BYTES = 200
_UNAVAILABLE = re.compile(
    r"(maximum queue size|Request timeout expired)$|^(GRPC server is shutting|Server (is stopping|not ready))"
)
# How vLLM's backend fails on them, where Headway's wrapper is not around it.
_BAD_SAMPLING = "'NoneType' object has no attribute 'lora_name'"
_GATEWAYS_ERROR = re.compile(
    r"(?P<code>[A-Z_]+): (?P<message>.*?)( \(retry after (?P<wait>\d{1,9}) s\))?(?P<tag> \[\w+\])?", re.DOTALL
)
_BY_CODE = {
    kind.grpc_code: kind
    for kind in (
        errors.Unauthenticated,
        errors.Forbidden,
        errors.NotFound,
        errors.Unsupported,
        errors.DeadlinePassed,
    )
}


class TritonUpstream(Upstream):
    def __init__(self, address: Address) -> None:
        self._channel = address.channel()
        self._infer = self._channel.unary_unary(f"/{SERVICE.full_name}/ModelInfer")
        self._stream = self._channel.stream_stream(
            f"/{SERVICE.full_name}/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )
        # Each with the model for whose silence it may be abandoned.
        self._open_calls: dict[Any, str | None] = {}
        self._cancelling: set[asyncio.Task[None]] = set()
        self._bundles = BundleReader()

    async def infer(self, call: Call) -> None:
        model, generation = call.model, call.request.generation
        if model.passes_through:
            raise errors.NotFound(f"this replica's '{model.name}' is another model")
        name = secrets.token_hex(8) if model.cancels_by_name else ""
        labels = {NAME: name} if name else {}
        if is_bundled := name and wants_only_text(call):
            labels[BUNDLE] = self._bundles.key
        raw = protobuf.write_request(model.name, tensors_for(call, labels))
        # Only a first try is given up for its model's silence, in case the request is just slow.
        tag = None if call.is_retry else model.name
        if not model.streams:
            with self._open(rpc := self._infer(raw, metadata=call.metadata), tag):
                response = await rpc
            call.on_chunk(
                protobuf.read_response(service_pb2.ModelInferResponse.FromString(response), len(response))
            )
            return
        is_complete = False

        def on_response(message: Any) -> None:
            nonlocal is_complete
            chunk = protobuf.read_response(message, message.ByteSize())
            is_complete = chunk.parameters.get(FINAL_PARAMETER) is True
            if is_bundled and (bundle := bundle_in(chunk)):
                self._bundles.read(bundle)
                if not is_complete:
                    return
            call.on_chunk(
                generated(chunk, call) if generation else chunk._replace(tokens=int(bool(chunk.outputs)))
            )

        def on_token(text: str) -> None:
            call.on_chunk(ResponseChunk(model.name, _CHUNK_BYTES + len(text), tokens=1, text=text))

        answer = self._send_on_stream(raw, call.metadata, on_response, tag)
        with self._bundles.expecting(name, on_token) if is_bundled else nullcontext():
            await (self._cancellable_by_name(answer, model, name) if name else answer)
        # Other engines may end with an empty response, which Triton does not send.
        if model.marks_last_response and not is_complete:
            raise Unavailable("Triton ended the stream before the answer was complete", retry_after_s=1)

    async def close(self) -> None:
        await asyncio.gather(*self._cancelling)
        self.abandon()
        await self._channel.close()

    async def is_live(self, timeout_s: float | None = None) -> bool:
        return bool((await self._ask("ServerLive", timeout_s)).live)

    async def models(self, *, loading: bool = False) -> set[str]:
        index = await self._ask("RepositoryIndex", ready=not loading)
        return {model.name for model in index.models if not loading or model.state == "LOADING"}

    async def is_ready(self, model: str) -> bool:
        return bool((await self._ask("ModelReady", name=model)).ready)

    async def describe(self, model: str) -> ModelInfo:
        config = (await self._ask("ModelConfig", name=model)).config
        versions = (await self._ask("ModelMetadata", name=model)).versions
        members = [await self.describe(step.model_name) for step in config.ensemble_scheduling.step]
        return model_info(model, config, tuple(versions), members)

    async def sign_of_life(self, model: ModelInfo) -> None:
        if model.generates:
            # It batches continuously, so one token comes at once, however long the other answers take.
            request = SubRequest(None, Generation(b"a", None, {"max_tokens": 1}), 1, 1, 1, streams=True)
            await self.infer(Call(model, request, SchedulingHints(), (), lambda _: None, is_retry=True))
        elif model.streams:
            # Triton counts its work as done once it has been handed over, so only an answer can tell.
            await asyncio.Event().wait()
        else:
            before = await self._executions(model.name)
            while await self._executions(model.name) == before:
                await asyncio.sleep(_STATISTICS_POLL_S)

    async def _executions(self, model: str) -> int:
        return sum(
            one.execution_count for one in (await self._ask("ModelStatistics", name=model)).model_stats
        )

    def abandon(self, model: str | None = None) -> None:
        for rpc in [rpc for rpc, tag in self._open_calls.items() if model in (None, tag)]:
            rpc.cancel()

    async def forward(self, method: str, request: bytes, timeout_s: float | None = None) -> bytes:
        timeout_s = timeout_s or (
            _LOAD_TIMEOUT_S if method.startswith("RepositoryModel") else _CONTROL_TIMEOUT_S
        )
        try:
            rpc = self._channel.unary_unary(f"/{SERVICE.full_name}/{method}")(request, timeout=timeout_s)
        except grpc.aio.UsageError:
            raise Unavailable("Triton is not available: it is no longer a replica", retry_after_s=1) from None
        with self._open(rpc, None):
            return bytes(await rpc)

    async def load(self, model: str, config: ModelConfig, timeout_s: float) -> None:
        """Triton loads the new copy beside the old, which finishes what it has begun."""
        given = {"config": {"string_param": config_json(config)}}
        try:
            await self._ask("RepositoryModelLoad", timeout_s, model_name=model, parameters=given)
        except errors.DeadlinePassed:
            raise Failed(f"it took more than {timeout_s:g}s") from None
        except RequestError as error:
            # The error's own message is cut short, and the model's words come last.
            whole = (
                error.__cause__.details() if isinstance(error.__cause__, grpc.aio.AioRpcError) else str(error)
            )
            if "explicit model load" in (cause := model_error(whole or "")):
                cause = "start Triton with --model-control-mode=explicit"
            raise Failed(cause) from None

    async def adjust(self, model: str, adjustment: Adjustment) -> None:
        await self._tell(model, adjustment.parameters())

    async def batches(self) -> dict[tuple[str, str, int], int]:
        return {
            (model.name, model.version, batch.batch_size): batch.compute_infer.count
            for model in (await self._ask("ModelStatistics")).model_stats
            for batch in model.batch_stats
        }

    async def memory_bytes(self, model: str) -> int:
        """Only some backends report it, and only of a GPU."""
        statistics = (await self._ask("ModelStatistics", name=model)).model_stats
        return max((usage.byte_size for version in statistics for usage in version.memory_usage), default=0)

    async def _ask(self, method: str, timeout_s: float | None = None, **fields: Any) -> Any:
        described = SERVICE.methods_by_name[method]
        request = getattr(service_pb2, described.input_type.name)(**fields)
        response = await self.forward(method, request.SerializeToString(), timeout_s)
        return getattr(service_pb2, described.output_type.name).FromString(response)

    async def _tell(self, model: str, parameters: Mapping[str, int | str]) -> None:
        """Triton has no way into a loaded model but a request."""
        request = TensorRequest([Tensor("stream", "BOOL", [1], b"\1")], parameters={**parameters})
        await self._send_on_stream(protobuf.write_request(model, request), (), lambda _: None, None)

    async def _cancellable_by_name(
        self, answer: Coroutine[Any, Any, None], model: ModelInfo, name: str
    ) -> None:
        """Triton can crash if a stream is cancelled as it writes to it, so the model is asked to end it."""

        async def cancel() -> None:
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(_CANCEL_GRACE_S):
                    # No instance can be addressed, but Triton gives them requests in turn.
                    for _ in range(instance_count(model.config)):
                        await self._tell(model.name, {CANCEL: name})
                    await asyncio.wait([reading])
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)

        try:
            await asyncio.shield(reading := asyncio.create_task(answer))
        except asyncio.CancelledError:
            self._cancelling.add(cancelling := asyncio.create_task(cancel()))
            cancelling.add_done_callback(self._cancelling.discard)
            raise

    async def _send_on_stream(
        self, request: bytes, metadata: Metadata, on_response: Callable[[Any], None], tag: str | None
    ) -> None:
        """A stream to a request, because cancelling a stream cancels everything on it.

        The metadata `triton_grpc_error` would give errors their codes, but with it a model's quick error
        crashes Triton 2.51 about once in a thousand times.
        """
        error = None
        with self._open(rpc := self._stream(iter([request]), metadata=metadata), tag):
            async for message in rpc:
                if not message.error_message:
                    on_response(message.infer_response)
                    continue
                is_final = protobuf.read_parameters(message.infer_response.parameters).get(FINAL_PARAMETER)
                # Only a model's responses have that mark, so without it Triton itself refused the request.
                error = _stream_error(message.error_message, was_run=is_final is not None)
                # Otherwise the stream is about to end, and needs no cancelling.
                if is_final is False:
                    break
        if error:
            raise error

    @contextmanager
    def _open(self, rpc: Any, tag: str | None) -> Iterator[None]:
        self._open_calls[rpc] = tag
        try:
            yield
        except grpc.aio.AioRpcError as error:
            wait = (error.trailing_metadata() or {}).get("retry-after", "")
            raise _request_error(error.code(), error.details() or "", wait) from error
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise errors.Abandoned(
                "Triton is not available: it has stopped answering", retry_after_s=1
            ) from None
        finally:
            del self._open_calls[rpc]
            rpc.cancel()


def _stream_error(text: str, *, was_run: bool) -> RequestError:
    """Works out the status code, which a stream does not carry."""
    # Another gateway in Triton's place writes it out.
    if (found := _GATEWAYS_ERROR.fullmatch(text)) and found["code"] in Code.__members__:
        return _request_error(
            Code[found["code"]], found["message"] + (found["tag"] or ""), found["wait"] or ""
        )
    tag = split_tag(text)[1]
    if _BAD_SAMPLING in text:
        return errors.Invalid("vLLM refused the sampling parameters: Triton's log says why")
    if tag in (ErrorTag.QUEUE_FULL, ErrorTag.UNAVAILABLE) or _UNAVAILABLE.search(text):
        return _request_error(Code.UNAVAILABLE, text)
    is_invalid = tag or not was_run or errors.TOO_LONG_FOR_VLLM.search(text)
    return _request_error(Code.INVALID_ARGUMENT if is_invalid else Code.INTERNAL, text)


def _request_error(code: Code, text: str, wait: str = "") -> RequestError:
    """Triton says UNAVAILABLE for a full queue, an expired request and an outage alike."""
    message, tag = split_tag(text)
    if code is Code.RESOURCE_EXHAUSTED:
        return errors.Shed(message, retry_after_s=int(wait)) if wait.isdecimal() else errors.TooLarge(message)
    if code is Code.UNAVAILABLE and (tag is ErrorTag.QUEUE_FULL or "Exceeds maximum queue size" in message):
        return errors.QueueFull(message, retry_after_s=1)
    if code is Code.UNAVAILABLE and "timeout expired" in message:
        return errors.DeadlinePassed(message)
    if re.search(r"Stub process '.*' is not healthy", message):
        return errors.ModelDied(f"the model's process has died or hangs: {message[:300]}", retry_after_s=1)
    if "Request for unknown model" in message:
        return errors.NotFound(message)
    if code in (Code.UNAVAILABLE, Code.CANCELLED):
        return Unavailable(f"Triton is not available: {message[:300]}", retry_after_s=1)
    if code in (Code.ALREADY_EXISTS, Code.INVALID_ARGUMENT):
        is_too_long = tag is ErrorTag.TOO_LONG or errors.TOO_LONG_FOR_VLLM.search(message)
        return (errors.TooLong if is_too_long else errors.Invalid)(message)
    return _BY_CODE.get(code, Failed)(message)
