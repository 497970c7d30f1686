"""The control plane's calls: who may make them, when they may run, and how they end."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError

from control_plane.api import naming, rollout_calls
from control_plane.api.job import Job
from control_plane.api.schema import SERVICE, read_request, write_response
from control_plane.api.task import Failure, Task
from control_plane.errors import BadInput, HeadwayError, parse_option
from control_plane.gateway.errors import Invalid, RequestError, Shed, Unavailable, as_request_error
from control_plane.gateway.frontends.exchange import Routes
from control_plane.gateway.frontends.grpc import Context
from control_plane.gateway.frontends.kserve import control
from control_plane.gateway.gateway import Gateway
from control_plane.operations.dashboard.routes import Dashboard
from control_plane.operations.operations import Operations, Started
from control_plane.operations.rollout.rollouts import Busy
from control_plane.operations.status import status_of
from control_plane.spec.names import checked_name
from control_plane.triton.metrics import is_taking_traffic

QUIET_S = 30
MAX_SIMULATIONS = 2
_CHANGES_SHOWN = 20
_WATCH_S = 0.1
_OVERRIDE = "try again when it is idle, or set allow_live_traffic"
_CALLER_LEFT = Failure("CANCELLED", "the call was cancelled")
_SHUTTING_DOWN = Failure("UNAVAILABLE", "the gateway is shutting down")
_TRAFFIC_CAME = Failure(
    "ABORTED", f"a client's request reached the gateway, so the load was stopped: {_OVERRIDE}"
)
_log = logging.getLogger(__name__)


class _NotNow(RequestError):
    grpc_code = grpc.StatusCode.FAILED_PRECONDITION


class _Busy(RequestError):
    grpc_code = grpc.StatusCode.ABORTED


class ControlPlane:
    def __init__(self, gateway: Gateway, *, started: Started) -> None:
        self._gateway, self._pipeline, self._started = gateway, gateway.pipeline, started
        self._operations = Operations(gateway, started)
        self._load_test: Job | None = None
        self._simulations: set[Job] = set()
        self.name: str = SERVICE.full_name
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        self.handlers = {
            method: kind(functools.partial(self._as_admin, method, answer))
            for method, kind, answer in (
                ("Tune", stream, self._run_load_test),
                ("Verify", stream, self._run_load_test),
                ("Sweep", stream, self._run_load_test),
                ("Simulate", unary, self._simulate),
                ("GetStatus", unary, self._get_status),
                ("Apply", stream, self._roll_out),
                ("Rollback", stream, self._roll_out),
            )
        }

    def routes(self) -> Routes:
        return Dashboard(self._operations).routes()

    def background_tasks(self) -> list[Callable[[], Awaitable[None]]]:
        return self._operations.background_tasks()

    async def drain(self) -> None:
        jobs = [job for job in (self._load_test, *self._simulations) if job]
        for job in jobs:
            job.stop(_SHUTTING_DOWN)
        await self._operations.drain()
        if jobs:
            await asyncio.wait([job.running for job in jobs])

    async def _as_admin(
        self,
        method: str,
        answer: Callable[[str, bytes, Context], Awaitable[bytes | None]],
        raw: bytes,
        context: Context,
    ) -> bytes | None:
        try:
            control.authorize(self._gateway, method, dict(context.invocation_metadata()))
            return await answer(method, raw, context)
        except DecodeError:
            error: RequestError = Invalid(f"the request is not a valid {method}Request")
        except (RequestError, BadInput) as failure:
            error = as_request_error(failure)
        return await _abort(context, Failure(error.grpc_code.name, str(error)))

    async def _get_status(self, method: str, raw: bytes, context: Context) -> bytes:
        job = self._load_test
        fields = await status_of(
            self._gateway, self._operations, read_request(method, raw).most_changes or _CHANGES_SHOWN
        )
        return write_response(
            method, fields | {"taking_traffic": self._taking_traffic, "job": job and job.status}
        )

    async def _roll_out(self, method: str, raw: bytes, context: Context) -> None:
        self._refuse_if_busy(rollouts_too=False)
        call = rollout_calls.apply if method == "Apply" else rollout_calls.rollback
        request = read_request(method, raw)
        model = await self._gateway.catalog.get(parse_option("model", checked_name, request.model))
        try:
            await call(self._operations, model.info, request, context)
        except BadInput:
            raise
        except HeadwayError as error:
            raise (_Busy if isinstance(error, Busy) else _NotNow)(str(error)) from None

    async def _simulate(self, method: str, raw: bytes, context: Context) -> bytes:
        task = await self._task(method, raw)
        self._refuse_if_draining()
        if len(self._simulations) >= MAX_SIMULATIONS:
            raise Shed(f"{MAX_SIMULATIONS} simulations are under way: try again when one has ended")
        self._simulations.add(job := Job(task, self._after_simulation))
        response = b""
        try:
            while (event := await job.events.get()) is not None:
                if isinstance(event, bytes):
                    response = event
        except asyncio.CancelledError:
            job.stop(_CALLER_LEFT)
            raise
        await _abort_unless_done(context, job)
        return response

    async def _after_simulation(self, job: Job) -> None:
        self._simulations.remove(job)

    async def _run_load_test(self, method: str, raw: bytes, context: Context) -> None:
        # Before the models are looked up, since the running job may be reloading them.
        self._refuse_if_busy()
        task = await self._task(method, raw)
        spares_traffic = not read_request(method, raw).allow_live_traffic
        if spares_traffic:
            await self._refuse_under_traffic(task.triton)
        self._refuse_if_busy()
        self._load_test = job = Job(task, self._after_load_test)
        _log.info("starting a %s of %s", method, ", ".join(task.models))
        # A task of its own, because a caller who does not read holds this one up.
        guard = asyncio.create_task(self._stop_on_traffic(job)) if spares_traffic else None
        try:
            while (event := await job.events.get()) is not None:
                await context.write(
                    write_response(method, {"progress": event}) if isinstance(event, str) else event
                )
        except BaseException:
            job.stop(_CALLER_LEFT)
            raise
        finally:
            if guard:
                guard.cancel()
        await _abort_unless_done(context, job)

    async def _after_load_test(self, job: Job) -> None:
        try:
            for model in job.task.models:
                await self._gateway.reloaded(model)
        finally:
            self._load_test = None
        ending = job.failure or job.stopped
        _log.info("the %s has ended%s", job.task.method, f" with {ending.code}" if ending else "")

    async def _task(self, method: str, raw: bytes) -> Task:
        gateway, request = self._gateway, read_request(method, raw)
        sla_mix, config_name = self._started.sla_mix, self._started.config_name
        if request.slas:
            sla_mix = await asyncio.to_thread(
                naming.named_sla_mix, request.slas, gateway.settings.config.classes
            )
            config_name = sla_mix.name
        if written := getattr(request, "config_name", ""):
            config_name = parse_option("config_name", checked_name, written)
        takes_several = hasattr(request, "models")
        asked = request.models if takes_several else filter(None, [request.model])
        models = await naming.served_models(asked, sla_mix, gateway.catalog)
        if not takes_several and len(models) > 1:
            raise Invalid(f"{method} takes one model: name one of {', '.join(models)}")
        # A job measures one replica, and so gives the goodput of one.
        for model in models:
            if model in gateway.catalog.models and gateway.catalog.models[model].info.passes_through:
                raise Invalid(f"'{model}' is not in Triton: measure it with 'headway tune --url'")
        replicas = gateway.fleet.tritons()
        replica = next((replica for replica in replicas if models[0] in replica.models), replicas[0])
        return Task(
            method,
            raw,
            models,
            sla_mix,
            config_name,
            self._started.repository,
            str(replica.address),
            replica.metrics_url,
        )

    @property
    def _taking_traffic(self) -> bool:
        return time.monotonic() - self._pipeline.last_traffic_at < QUIET_S

    def _refuse_if_draining(self) -> None:
        if self._pipeline.draining:
            raise Unavailable(_SHUTTING_DOWN.message)

    def _refuse_if_busy(self, *, rollouts_too: bool = True) -> None:
        self._refuse_if_draining()
        if rollouts_too and (rollout := self._operations.rollouts.current):
            raise _Busy(f"a rollout of '{rollout.model}' is under way: wait for it")
        if job := self._load_test:
            raise _Busy(
                f"a {job.task.method} of {', '.join(job.task.models)} is running: wait for it, or cancel it"
            )

    async def _refuse_under_traffic(self, address: str) -> None:
        await self._gateway.peers.sync()
        if not self._taking_traffic and await self._triton_is_working(address):
            # The load may be that of a job that began during the sample.
            self._refuse_if_busy()
            raise _NotNow(f"Triton is answering requests: {_OVERRIDE}")
        if self._taking_traffic:
            raise _NotNow(f"the gateway has taken traffic in the last {QUIET_S}s: {_OVERRIDE}")

    async def _triton_is_working(self, address: str) -> bool:
        """Clients may reach it by another way than this gateway."""
        try:
            return await asyncio.to_thread(is_taking_traffic, address)
        except HeadwayError as error:
            raise Unavailable(str(error)) from None

    async def _stop_on_traffic(self, job: Job) -> None:
        while not self._taking_traffic:
            await asyncio.sleep(_WATCH_S)
        job.stop(_TRAFFIC_CAME)


async def _abort_unless_done(context: Context, job: Job) -> None:
    if ending := job.failure or job.stopped:
        await _abort(context, ending)


async def _abort(context: Context, failure: Failure) -> NoReturn:
    # A status travels in metadata, which clients limit to a few kilobytes.
    message = failure.message.encode(errors="backslashreplace")[:2000].decode(errors="ignore")
    await context.abort(grpc.StatusCode[failure.code], message)
    raise AssertionError("abort does not return")
