"""`tune`, `verify` and `sweep`, which measure a model live.

Each imports its work late, so that other commands and bad options need not wait for SciPy and plotly.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from rich.console import Console

from control_plane.cli.common import JsonOption, KeyVariableOption, api_key, print_json, progress, with_groups
from control_plane.cli.cost import pricing
from control_plane.cli.tune_request import measuring_options, tuning_options, with_bundled_models
from control_plane.errors import BadInput, HeadwayError, brief, parse_option
from control_plane.spec.gateway import api_url
from control_plane.spec.prices import Pricing
from control_plane.spec.units import parse_duration_s
from control_plane.tuning.budget import BudgetLimit

if TYPE_CHECKING:
    from control_plane.tuning.request import TuneRequest

# A large model may have to be downloaded and compiled.
_LAUNCH_TIMEOUT_S = 1800.0
Number = TypeVar("Number", int, float)
UrlOption = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="Measure an OpenAI-compatible server, such as http://host/v1."),
]
LaunchOption = Annotated[
    str | None,
    typer.Option(metavar="COMMAND", help="Starts an OpenAI-compatible server: 'vllm serve M --port {port}'."),
]
BudgetOption = Annotated[
    str,
    typer.Option(
        metavar="TIME|TRIALS", help="For each model: the most time, or live trials, as in '12 trials of 30s'."
    ),
]


@with_groups(request=tuning_options, prices=pricing)
def tune(
    *,
    context: typer.Context,
    budget: BudgetOption = "4m",
    request: "TuneRequest",
    lower_max_batch_size: Annotated[
        bool, typer.Option("--lower-max-batch-size", help="Allow a max_batch_size below the present one.")
    ] = False,
    together: Annotated[
        bool,
        typer.Option("--together", help="The models share a machine: measure them under their joint load."),
    ] = False,
    launch: LaunchOption = None,
    flags: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="FLAG=V1,V2", help="Values to try for a flag of --launch; repeatable."),
    ] = None,
    url: UrlOption = None,
    key_variable: KeyVariableOption = None,
    prices: Pricing,
    as_json: JsonOption = False,
) -> None:
    """Find the settings that carry the most traffic within an SLA, and prove them live."""
    limit = parse_option("--budget", BudgetLimit.parse, budget)
    if flags and launch is None:
        raise BadInput("--set: it names flags of a --launch command, and there is none")
    if url is not None or launch is not None:
        request = _on_server(request, context, url, key_variable, launch, _settings(flags or []))
    elif key_variable:
        raise BadInput("--key-variable: it names the key of a --url, and there is none")
    else:
        request = with_bundled_models(request)
    from control_plane.report.publish import publish_tune, tune_failure
    from control_plane.report.terminal import tune_summary
    from control_plane.tuning.commands.tune import tune_models

    request = replace(request, lower_max_batch_size=lower_max_batch_size, together=together)
    # As they were typed, since a result does not know an SLA's file, and `serve` needs it.
    sla_options = context.params["sla"]
    documents, failures = [], []
    for result in tune_models(request, limit, progress):
        documents.append(publish_tune(result, prices, sla_options))
        Console(stderr=as_json, soft_wrap=True).print(tune_summary(result, prices, sla_options))
        failures += [failure] if (failure := tune_failure(result)) else []
    if as_json:
        print_json(sla=request.sla_mix.name, models=documents)
    _raise_gravest(failures)


@with_groups(request=measuring_options)
def verify(
    *,
    context: typer.Context,
    rate: Annotated[
        float | None,
        typer.Option(metavar="R", help="Requests a second. Default: the goodput that the config records."),
    ] = None,
    budget: BudgetOption = "5m",
    url: UrlOption = None,
    launch: LaunchOption = None,
    key_variable: KeyVariableOption = None,
    request: "TuneRequest",
    as_json: JsonOption = False,
) -> None:
    """Check that a tuned config still carries its goodput. It changes nothing, and exits with 3 if not."""
    from control_plane.tuning.request import check_rate

    limit = parse_option("--budget", BudgetLimit.parse, budget)
    check_rate(rate)
    if launch is not None:
        request = _on_server(request, context, url, key_variable, launch, {})
    elif key_variable and url is None:
        raise BadInput("--key-variable: it names the key of a --url, and there is none")
    elif url is None and not (request.repository or request.triton):
        raise BadInput(
            "there is no ./model_repository to verify: run 'headway tune' first, "
            "or give --repository, --triton or --url"
        )
    url, key = None if url is None else _api_url(url), api_key(key_variable)
    from control_plane.report.documents import verify_document
    from control_plane.report.findings import verify_failure
    from control_plane.report.terminal import verify_summary
    from control_plane.tuning.commands.verify import verify_models

    documents, failures = [], []
    for result in verify_models(request, limit, rate, progress, url=url, key=key):
        documents.append(verify_document(result))
        Console(stderr=as_json, soft_wrap=True).print(verify_summary(result))
        failures += [failure] if (failure := verify_failure(result)) else []
    if as_json:
        print_json(sla=request.sla_mix.name, models=documents)
    _raise_gravest(failures)


@with_groups(request=tuning_options, prices=pricing)
def sweep(
    *,
    rate: Annotated[
        list[str] | None, typer.Option(metavar="R", help="Requests a second, open loop; repeatable.")
    ] = None,
    concurrency: Annotated[
        list[str] | None, typer.Option(metavar="N", help="Callers that each wait for an answer; repeatable.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=V1,V2", help="A setting's values; repeatable.")
    ] = None,
    duration: Annotated[str, typer.Option(metavar="TIME", help="Of each point.")] = "30s",
    bare: Annotated[bool, typer.Option("--bare", help="Send straight to Triton, with no gateway.")] = False,
    url: UrlOption = None,
    key_variable: KeyVariableOption = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the table here too.")] = None,
    request: "TuneRequest",
    prices: Pricing,
    as_json: JsonOption = False,
) -> None:
    """Measure a model live, over a grid of settings, rates and concurrencies."""
    from control_plane.tuning.request import Grid

    grid = Grid(
        _numbers("--rate", float, rate or []),
        _numbers("--concurrency", int, concurrency or []),
        _settings(settings or []),
        parse_option("--duration", parse_duration_s, duration),
        bare,
    )
    from control_plane.report.publish import publish_sweep
    from control_plane.report.terminal import sweep_summary
    from control_plane.tuning.commands.sweep import sweep as run_sweep
    from control_plane.tuning.commands.sweep import sweep_url

    if url is None:
        result = run_sweep(with_bundled_models(request), grid, progress)
    else:
        result = sweep_url(with_bundled_models(request), grid, _api_url(url), api_key(key_variable), progress)
    document = publish_sweep(result, prices, csv)
    Console(stderr=as_json, soft_wrap=True).print(sweep_summary(result, prices))
    if as_json:
        print_json(**document)
    if result.error:
        raise result.error


def _numbers(flag: str, kind: Callable[[str], Number], options: list[str]) -> tuple[Number, ...]:
    try:
        return tuple(kind(item) for option in options for item in option.split(","))
    except ValueError:
        raise BadInput(f"{flag}: {brief(' '.join(options))} should be numbers, such as 8 or 8,16") from None


def _settings(options: list[str]) -> dict[str, tuple[str, ...]]:
    settings: dict[str, tuple[str, ...]] = {}
    for option in options:
        key, _, written = option.partition("=")
        values = tuple(value.strip() for value in written.split(","))
        if not key.strip() or not all(values):
            raise BadInput(f"--set: {brief(option)} should be like instance_count=1,2")
        settings[key.strip()] = settings.get(key.strip(), ()) + values
    return settings


def _api_url(written: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", written):
        raise BadInput("--url: should be like http://localhost:8080/v1, with no password or query")
    return written


def _on_server(
    request: "TuneRequest",
    context: typer.Context,
    url: str | None,
    key_variable: str | None,
    command: str | None,
    choices: dict[str, tuple[str, ...]],
) -> "TuneRequest":
    """For an OpenAI-compatible server, which is at the URL or is started by the command."""
    from control_plane.tuning.launch import Launch

    if (url is not None) + (command is not None) + bool(request.triton) > 1:
        raise BadInput("--url, --launch and --triton each say where the model is: give one")
    if len(request.models) != 1 or request.input_data:
        raise BadInput(
            "--url and --launch need one --model, as the server names it, and take no --input-data"
        )
    request = replace(request, repository=None, key=api_key(key_variable))
    if command is None:
        return replace(request, url=parse_option("--url", api_url, url or ""))
    source = context.get_parameter_source("load_timeout")
    timeout_s = _LAUNCH_TIMEOUT_S if source and source.name == "DEFAULT" else request.load_timeout_s
    return replace(request, launch=Launch.parse(command, choices), load_timeout_s=timeout_s)


def _raise_gravest(failures: Sequence[HeadwayError]) -> None:
    """One error for all the models, with the highest of their exit statuses."""
    if failures:
        gravest = max(failures, key=lambda error: error.exit_status)
        raise type(gravest)("\n".join(map(str, failures)))
