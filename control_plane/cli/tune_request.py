"""The options that `tune`, `verify` and `sweep` share: what to measure, under which traffic, and where."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from control_plane.cli.common import (
    ConfigNameOption,
    LoadTimeoutOption,
    ModelsOption,
    RepositoryOption,
    SlasOption,
    TritonBinaryOption,
    TritonMetricsOption,
    WorkloadOption,
    metrics_url,
    progress,
    triton_address,
    with_groups,
)
from control_plane.cli.workload import chosen_workload, trace_options
from control_plane.errors import BadInput, parse_option
from control_plane.spec.input_data import load_input_data
from control_plane.spec.mix import load_sla_mix
from control_plane.spec.names import checked_name
from control_plane.spec.trace import TraceOptions
from control_plane.spec.units import parse_duration_s

if TYPE_CHECKING:
    from control_plane.tuning.request import TuneRequest


@with_groups(trace=trace_options)
def measuring_options(
    *,
    sla: SlasOption,
    models: ModelsOption = None,
    workload: WorkloadOption = None,
    input_data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Real inputs, in perf_analyzer's JSON format.")
    ] = None,
    repository: RepositoryOption = None,
    triton: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="A running Triton to use, and then restore. Default: start one."
        ),
    ] = None,
    triton_metrics: TritonMetricsOption = None,
    triton_binary: TritonBinaryOption = None,
    load_timeout: LoadTimeoutOption = "2m",
    config_name: ConfigNameOption = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where tuned configs and reports lie. Default: beside the model."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes arrivals and inputs repeatable.")] = None,
    trace: TraceOptions,
) -> "TuneRequest":
    """It writes nothing, so the request has no repository if none is named and the default is absent."""
    from control_plane.triton.repository import DEFAULT_ROOT, Repository
    from control_plane.tuning.request import TuneRequest

    sla_mix = load_sla_mix(sla)
    if output and output.exists() and not output.is_dir():
        raise BadInput(f"--output: {output} is a file; name a folder")
    has_default = DEFAULT_ROOT.is_dir() and any(DEFAULT_ROOT.iterdir())
    request = TuneRequest(
        sla_mix,
        chosen_workload(workload, trace),
        tuple(models or ()),
        triton=None if triton is None else triton_address(triton),
        triton_metrics=metrics_url(triton_metrics),
        triton_binary=triton_binary,
        config_name=None if config_name is None else parse_option("--config-name", checked_name, config_name),
        input_data=load_input_data(input_data) if input_data else None,
        output=output,
        seed=seed,
        load_timeout_s=parse_option("--load-timeout", parse_duration_s, load_timeout),
        repository=Repository.open(repository) if repository or has_default else None,
    )
    if request.triton:
        _warn_of_traffic(request.triton)
    return request


@with_groups(request=measuring_options)
def tuning_options(
    *,
    request: "TuneRequest",
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Ignore a stored profile, and an interrupted run.")
    ] = False,
    black_box: Annotated[
        bool, typer.Option("--black-box", help="Measure Headway's own LLM from outside, as vLLM is measured.")
    ] = False,
) -> "TuneRequest":
    return replace(request, fresh=fresh, black_box=black_box)


def with_bundled_models(request: "TuneRequest") -> "TuneRequest":
    """They are laid out where there is no repository, but not for a Triton that has its own."""
    from control_plane.triton.repository import Repository

    return replace(
        request, repository=request.repository or (None if request.triton else Repository.open(None))
    )


def _warn_of_traffic(address: str) -> None:
    from control_plane.triton.metrics import is_taking_traffic

    if is_taking_traffic(address):
        progress(
            f"warning: the Triton at {address} is taking traffic, which will slow and be slowed by this run"
        )
