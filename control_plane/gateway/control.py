"""KServe's calls other than inference: who may make each, and their way to Triton."""

import grpc
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from control_plane.gateway.callers import Headers
from control_plane.gateway.errors import Invalid, from_triton
from control_plane.gateway.pipeline import Pipeline

# Probes carry no key.
_OPEN = {"ServerLive", "ServerReady", "ModelReady"}
_FOR_TENANTS = {"ServerMetadata", "ModelMetadata", "ModelConfig", "ModelStatistics", "RepositoryIndex"}
_LOADING = {
    "RepositoryModelLoad": service_pb2.RepositoryModelLoadRequest,
    "RepositoryModelUnload": service_pb2.RepositoryModelUnloadRequest,
}


def authorize(pipeline: Pipeline, method: str, headers: Headers) -> None:
    if method not in _OPEN:
        tenant = pipeline.callers.tenant(headers)
        # Whatever is not known to be harmless is the admin's, including calls that Triton adds later.
        if method not in _FOR_TENANTS:
            pipeline.callers.require_admin(tenant, method)


async def forward(pipeline: Pipeline, method: str, request: bytes) -> bytes:
    if method == "ServerLive":
        return bytes(service_pb2.ServerLiveResponse(live=True).SerializeToString())
    if method == "ServerReady":
        return bytes(service_pb2.ServerReadyResponse(ready=await is_ready(pipeline)).SerializeToString())
    try:
        loaded = _LOADING[method].FromString(request).model_name if method in _LOADING else None
        response = await pipeline.upstream.forward(method, request)
        if loaded:
            await pipeline.catalog.refresh(reloaded=loaded)
    except DecodeError:
        raise Invalid(f"the request is not a valid {method} message") from None
    except grpc.aio.AioRpcError as error:
        raise from_triton(error) from None
    return response


async def is_ready(pipeline: Pipeline) -> bool:
    if pipeline.draining:
        return False
    try:
        # Triton itself says no for as long as any model that once failed or was unloaded is listed.
        index = await pipeline.upstream.ask("RepositoryIndex", ready=True)
    except grpc.aio.AioRpcError:
        return False
    ready = {model.name for model in index.models}
    return bool(ready) and pipeline.catalog.only <= ready
