from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from control_plane.cli.common import JsonOption, parse_option, print_json, progress, with_groups
from control_plane.cli.tune_request import (
    KeyVariableOption,
    UrlOption,
    api_key,
    api_url,
    measuring_options,
    raise_gravest,
)
from control_plane.errors import BadInput
from control_plane.spec.units import parse_duration_s

if TYPE_CHECKING:
    from control_plane.tuning.request import TuneRequest


@with_groups(request=measuring_options)
def verify(
    *,
    rate: Annotated[
        float | None,
        typer.Option(metavar="R", help="Requests a second. Default: the goodput that the config records."),
    ] = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="The most time to spend on each model.")] = "5m",
    url: UrlOption = None,
    key_variable: KeyVariableOption = None,
    request: "TuneRequest",
    as_json: JsonOption = False,
) -> None:
    """Check that a tuned config still carries its goodput. It changes nothing, and exits with 3 if not."""
    from control_plane.tuning.request import check_rate

    budget_s = parse_option("--budget", parse_duration_s, budget)
    if rate is not None:
        check_rate(rate)
    _check_target(request, url, key_variable)
    url, key = None if url is None else api_url(url), api_key(key_variable)
    # Imported here, so that other commands and bad options need not wait for SciPy and plotly.
    from control_plane.report.documents import verify_document
    from control_plane.report.findings import verify_failure
    from control_plane.report.terminal import verify_summary
    from control_plane.tuning.commands.verify import verify_models

    documents, failures = [], []
    for result in verify_models(request, budget_s, rate, progress, url=url, key=key):
        documents.append(verify_document(result))
        Console(stderr=as_json, soft_wrap=True).print(verify_summary(result))
        failures += [failure] if (failure := verify_failure(result)) else []
    if as_json:
        print_json(sla=request.sla_mix.name, models=documents)
    raise_gravest(failures)


def _check_target(request: "TuneRequest", url: str | None, key_variable: str | None) -> None:
    if url is not None:
        if request.triton or request.input_data:
            raise BadInput("--url takes no --triton or --input-data")
    elif key_variable:
        raise BadInput("--key-variable: it names the key of a --url, and there is none")
    elif not (request.repository or request.triton):
        raise BadInput(
            "there is no ./model_repository to verify: run 'headway tune' first, "
            "or give --repository, --triton or --url"
        )
