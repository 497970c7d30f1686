"""Tune, Verify, Sweep and Simulate as a worker does them: by the same functions as the commands."""

from collections.abc import Callable, Iterator
from typing import Any

from control_plane.api import results
from control_plane.api.schema import Message, read_request, write_response
from control_plane.api.task import Event, Failure, Task
from control_plane.errors import BadInput, HeadwayError, parse_option
from control_plane.report.documents import verify_document
from control_plane.report.publish import publish_sweep, publish_tune
from control_plane.spec.input_data import parse_input_data
from control_plane.spec.prices import Pricing
from control_plane.spec.trace import TraceOptions
from control_plane.spec.units import parse_duration_s
from control_plane.spec.workload import Workload, parse_workload
from control_plane.triton.repository import Repository
from control_plane.tuning.budget import DEFAULT_BUDGET_S, BudgetLimit
from control_plane.tuning.commands.sweep import sweep
from control_plane.tuning.commands.trials import Progress
from control_plane.tuning.commands.tune import tune_models
from control_plane.tuning.commands.verify import verify_models
from control_plane.tuning.commands.what_if import NoProfile, simulate
from control_plane.tuning.request import DEFAULT_DURATION_S, Grid, TuneRequest

# The fields of each response, and the error that its model ended with.
Responses = Iterator[tuple[results.Fields, HeadwayError | None]]
_VERIFY_BUDGET_S = 300.0


def perform(task: Task, send: Callable[[Event], None]) -> Failure | None:
    request = read_request(task.method, task.request)
    method = {"Tune": _tune, "Verify": _verify, "Sweep": _sweep, "Simulate": _simulate}[task.method]
    first_error: HeadwayError | None = None
    try:
        for fields, trouble in method(_order(task, request), request, send):
            send(write_response(task.method, fields))
            first_error = first_error or trouble
    except NoProfile as error:
        return Failure("FAILED_PRECONDITION", str(error))
    if first_error:
        raise first_error
    return None


def _tune(order: TuneRequest, request: Message, progress: Progress) -> Responses:
    limit = _budget(request.budget, DEFAULT_BUDGET_S)
    pricing = Pricing(**_given(request.pricing))
    for result in tune_models(order, limit, progress):
        yield {"result": results.tune_fields(result, publish_tune(result, pricing))}, result.error


def _verify(order: TuneRequest, request: Message, progress: Progress) -> Responses:
    limit = _budget(request.budget, _VERIFY_BUDGET_S)
    rate_rps = request.rate_rps if request.HasField("rate_rps") else None
    for result in verify_models(order, limit, rate_rps, progress):
        yield {"result": results.verify_fields(result, verify_document(result))}, result.error


def _sweep(order: TuneRequest, request: Message, progress: Progress) -> Responses:
    written = request.duration
    grid = Grid(
        tuple(request.rates_rps),
        tuple(request.concurrencies),
        {
            key: tuple(each.strip() for each in values.split(","))
            for key, values in sorted(request.settings.items())
        },
        parse_option("duration", parse_duration_s, written) if written else DEFAULT_DURATION_S,
        request.bare,
    )
    pricing = Pricing(**_given(request.pricing))
    result = sweep(order, grid, progress)
    yield {"result": results.sweep_fields(result, publish_sweep(result, pricing))}, result.error


def _simulate(order: TuneRequest, request: Message, progress: Progress) -> Responses:
    rate_rps = request.rate_rps if request.HasField("rate_rps") else None
    simulation = simulate(order, dict(request.settings), rate_rps)
    yield results.simulation_fields(simulation), None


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


def _given(message: Message) -> dict[str, Any]:
    return {field.name: list(value) if field.is_repeated else value for field, value in message.ListFields()}


def _budget(written: str, default_s: float) -> BudgetLimit:
    return parse_option("budget", BudgetLimit.parse, written) if written else BudgetLimit(default_s)
