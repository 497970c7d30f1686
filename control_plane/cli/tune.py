from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from control_plane.cli.common import JsonOption, parse_option, print_json, progress, with_groups
from control_plane.cli.cost import pricing
from control_plane.cli.tune_request import raise_gravest, tuning_options
from control_plane.spec.prices import Pricing
from control_plane.spec.units import parse_duration_s

if TYPE_CHECKING:
    from control_plane.tuning.request import TuneRequest


@with_groups(request=tuning_options, prices=pricing)
def tune(
    *,
    context: typer.Context,
    budget: Annotated[
        str | None, typer.Option(metavar="TIME", help="The most time to spend on each model. Default: 4m.")
    ] = None,
    request: "TuneRequest",
    lower_max_batch_size: Annotated[
        bool, typer.Option("--lower-max-batch-size", help="Allow a max_batch_size below the present one.")
    ] = False,
    together: Annotated[
        bool,
        typer.Option("--together", help="The models share a machine: measure them under their joint load."),
    ] = False,
    prices: Pricing,
    as_json: JsonOption = False,
) -> None:
    """Find the settings that carry the most traffic within an SLA, and prove them live."""
    from control_plane.tuning.request import DEFAULT_BUDGET_S

    budget_s = DEFAULT_BUDGET_S if budget is None else parse_option("--budget", parse_duration_s, budget)
    # Imported here, so that other commands and bad options need not wait for SciPy and plotly.
    from control_plane.report.publish import publish_tune, tune_failure
    from control_plane.report.terminal import tune_summary
    from control_plane.tuning.commands.tune import tune_models

    request = replace(request, lower_max_batch_size=lower_max_batch_size, together=together)
    # As they were typed, since a result does not know an SLA's file, and `serve` needs it.
    sla_options = context.params["sla"]
    documents, failures = [], []
    for result in tune_models(request, budget_s, progress):
        documents.append(publish_tune(result, prices, sla_options))
        Console(stderr=as_json, soft_wrap=True).print(tune_summary(result, prices, sla_options))
        failures += [failure] if (failure := tune_failure(result)) else []
    if as_json:
        print_json(sla=request.sla_mix.name, models=documents)
    raise_gravest(failures)
