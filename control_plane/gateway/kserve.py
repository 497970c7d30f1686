"""What KServe's gRPC and HTTP front ends share: from a `ModelInferRequest` to its reply."""

from control_plane.gateway import tensors
from control_plane.gateway.auth import Headers, Tenant
from control_plane.gateway.errors import Invalid
from control_plane.gateway.models.model import Model
from control_plane.gateway.pipeline.pipeline import Pipeline
from control_plane.gateway.requests.execution import Reply
from control_plane.gateway.requests.request import Event, Work, kserve_builder, uses_shared_memory
from control_plane.gateway.tensors import InferRequest, InferResponse


async def submit(
    pipeline: Pipeline,
    request: InferRequest,
    tenant: Tenant,
    headers: Headers,
    arrived_at: float,
    *,
    streaming_hint: str | None,
    timeout_s: float | None = None,
) -> Reply:
    """With a `streaming_hint`, the call carries one response, and the hint says what to use for more."""
    caller = None
    build = kserve_builder(request)

    async def build_checked(model: Model, asked: Model) -> Work:
        if streaming_hint and model.info.decoupled:
            raise Invalid(f"'{model.info.name}' is a decoupled model: use {streaming_hint}")
        return await build(model, asked)

    try:
        caller = pipeline.callers.caller(
            tenant, headers, arrived_at, tensors.asked_priority(request), timeout_s
        )
        if not tenant.is_admin and uses_shared_memory(request):
            pipeline.callers.require_admin(tenant, "shared memory")
        return await pipeline.submit(caller, request.model_name, build_checked)
    except Exception as error:
        raise pipeline.turned_away(error, tenant, caller, request.model_name) from None


def response_for(request_id: str, event: Event) -> InferResponse:
    """A shared or cached response bears the id of the request that it first answered."""
    if event.response.id == request_id:
        return event.response
    response = type(event.response)()
    response.CopyFrom(event.response)
    response.id = request_id
    return response
