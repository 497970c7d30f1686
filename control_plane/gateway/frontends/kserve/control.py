"""KServe's calls other than inference: who may make each, and their way to Triton."""

import asyncio

from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2

from control_plane.gateway.auth import Headers
from control_plane.gateway.errors import Invalid, RequestError, Unavailable, as_request_error
from control_plane.gateway.gateway import Gateway

# Probes carry no key.
_OPEN = {"ServerLive", "ServerReady", "ModelReady"}
_FOR_TENANTS = {"ServerMetadata", "ModelMetadata", "ModelConfig", "ModelStatistics", "RepositoryIndex"}
# These go to every replica. Any other call goes to the first that can answer it.
_CHANGES = ("RepositoryModel", "Register", "Unregister", "Setting")
_LOADING = {
    "RepositoryModelLoad": service_pb2.RepositoryModelLoadRequest,
    "RepositoryModelUnload": service_pb2.RepositoryModelUnloadRequest,
}


def authorize(gateway: Gateway, method: str, headers: Headers) -> None:
    if method not in _OPEN:
        tenant = gateway.settings.auth.tenant(headers)
        # Whatever is not known to be harmless is the admin's, including calls that Triton adds later.
        if method not in _FOR_TENANTS:
            gateway.settings.auth.require_admin(tenant, method)


async def forward(gateway: Gateway, method: str, request: bytes) -> bytes:
    if method == "ServerLive":
        return bytes(service_pb2.ServerLiveResponse(live=True).SerializeToString())
    if method == "ServerReady":
        return bytes(service_pb2.ServerReadyResponse(ready=await gateway.is_ready()).SerializeToString())
    try:
        loaded = _LOADING[method].FromString(request).model_name if method in _LOADING else None
        asked = service_pb2.ModelReadyRequest.FromString(request).name if method == "ModelReady" else ""
    except DecodeError:
        raise Invalid(f"the request is not a valid {method} message") from None
    is_at_a_url = any(not replica.is_triton and asked in replica.models for replica in gateway.fleet.up)
    is_out_of_order = bool(asked) and gateway.catalog.is_out_of_order(asked)
    if is_out_of_order or is_at_a_url or (asked and not gateway.fleet.has_triton):
        is_ready = is_at_a_url and not is_out_of_order
        return bytes(service_pb2.ModelReadyResponse(ready=is_ready).SerializeToString())
    if not any(word in method for word in _CHANGES):
        return await _ask_in_turn(gateway, method, request)
    calls = (replica.upstream.forward(method, request) for replica in gateway.fleet.tritons())
    answers = await asyncio.gather(*calls, return_exceptions=True)
    if loaded:
        await gateway.reloaded(loaded)
    for answer in answers:
        if isinstance(answer, BaseException):
            raise as_request_error(answer)
    assert isinstance(answers[0], bytes)
    return answers[0]


async def _ask_in_turn(gateway: Gateway, method: str, request: bytes) -> bytes:
    """A replica may have just died, or lack the model."""
    outcome: bytes | Exception = Unavailable("no replica answers")
    for replica in gateway.fleet.tritons():
        try:
            outcome = await replica.upstream.forward(method, request)
        except RequestError as error:
            outcome = error
            continue
        if method != "ModelReady" or service_pb2.ModelReadyResponse.FromString(outcome).ready:
            break
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
