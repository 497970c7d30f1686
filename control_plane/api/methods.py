"""Tune, Verify, Sweep and Simulate as a worker does them: by the same functions as the commands."""

from collections.abc import Callable
from typing import Any

from control_plane.api import results
from control_plane.api.schema import Message, read_request, write_response
from control_plane.api.task import Failure, Progress, Result, Task
from control_plane.errors import BadInput, HeadwayError
from control_plane.report.documents import verify_document
from control_plane.report.publish import publish_sweep, publish_tune
from control_plane.spec.input_data import parse_input_data
from control_plane.spec.prices import Pricing
from control_plane.spec.units import parse_duration_s
from control_plane.spec.workload import TraceOptions, Workload, parse_workload
from control_plane.triton.repository import Repository
from control_plane.tuning.budget import DEFAULT_BUDGET_S, BudgetLimit
from control_plane.tuning.commands.sweep import sweep
from control_plane.tuning.commands.tune import tune_models
from control_plane.tuning.commands.what_if import NoProfile, simulate
from control_plane.tuning.request import (
    DEFAULT_DURATION_S,
    Grid,
    TuneRequest,
    check_rate,
)

Send = Callable[[Progress | Result], None]
_VERIFY_BUDGET_S = 300.0


def perform(task: Task, send: Send) -> Failure | None:
    request = read_request(task.method, task.request)
    try:
        {"Tune": _tune, "Verify": _verify, "Sweep": _sweep, "Simulate": _simulate}[task.method](
            _order(task, request), request, send
        )
    except NoProfile as error:
        return Failure("FAILED_PRECONDITION", str(error))
    return None


def _tune(order: TuneRequest, request: Message, send: Send) -> None:
    limit = _budget(request.budget, DEFAULT_BUDGET_S)
    pricing = _pricing(request.pricing)
    first_error: HeadwayError | None = None
    for result in tune_models(order, limit, lambda line: send(Progress(line))):
        fields = results.tune_fields(result, publish_tune(result, pricing))
        send(Result(write_response("Tune", {"result": fields})))
        first_error = first_error or result.error
    if first_error:
        raise first_error


def _verify(order: TuneRequest, request: Message, send: Send) -> None:
    limit = _budget(request.budget, _VERIFY_BUDGET_S)
    rate_rps = request.rate_rps if request.HasField("rate_rps") else None
    if rate_rps is not None:
        check_rate(rate_rps)
    from control_plane.tuning.commands.verify import verify_models

    first_error: HeadwayError | None = None
    for result in verify_models(order, limit, rate_rps, lambda line: send(Progress(line))):
        fields = results.verify_fields(result, verify_document(result))
        send(Result(write_response("Verify", {"result": fields})))
        first_error = first_error or result.error
    if first_error:
        raise first_error


def _sweep(order: TuneRequest, request: Message, send: Send) -> None:
    grid = Grid(
        tuple(request.rates_rps),
        tuple(request.concurrencies),
        {
            key: tuple(each.strip() for each in values.split(","))
            for key, values in sorted(request.settings.items())
        },
        _duration_s("duration", request.duration, DEFAULT_DURATION_S),
        request.bare,
    )
    pricing = _pricing(request.pricing)
    result = sweep(order, grid, lambda line: send(Progress(line)))
    fields = results.sweep_fields(result, publish_sweep(result, pricing))
    send(Result(write_response("Sweep", {"result": fields})))
    if result.error:
        raise result.error


def _simulate(order: TuneRequest, request: Message, send: Send) -> None:
    rate_rps = request.rate_rps if request.HasField("rate_rps") else None
    simulation = simulate(order, dict(request.settings), rate_rps)
    send(Result(write_response("Simulate", results.simulation_fields(simulation))))


def _order(task: Task, request: Message) -> TuneRequest:
    return TuneRequest(
        task.sla_mix,
        _workload(request.workload),
        task.models,
        Repository(task.repository) if task.repository else None,
        triton=task.triton,
        triton_metrics=task.triton_metrics,
        config_name=task.config_name,
        input_data=parse_input_data(request.input_data.encode(), "input_data")
        if request.input_data
        else None,
        seed=request.seed if request.HasField("seed") else None,
        fresh=getattr(request, "fresh", False),
        lower_max_batch_size=getattr(request, "lower_max_batch_size", False),
        together=getattr(request, "together", False),
    )


def _workload(written: Message) -> Workload:
    if not written.WhichOneof("content"):
        if written.HasField("trace"):
            raise BadInput("workload.trace: these options need a trace, in 'text' or 'data'")
        return Workload()
    options = TraceOptions.from_mapping(_given(written.trace), "workload.trace")
    return parse_workload(written.data or written.text.encode(), "workload", options)


def _pricing(written: Message) -> Pricing:
    return Pricing(**_given(written))


def _given(message: Message) -> dict[str, Any]:
    return {field.name: list(value) if field.is_repeated else value for field, value in message.ListFields()}


def _budget(written: str, default_s: float) -> BudgetLimit:
    try:
        return BudgetLimit.parse(written) if written else BudgetLimit(default_s)
    except ValueError as error:
        raise BadInput(f"budget: {error}") from None


def _duration_s(field: str, written: str, default_s: float) -> float:
    try:
        return parse_duration_s(written) if written else default_s
    except ValueError as error:
        raise BadInput(f"{field}: {error}") from None
