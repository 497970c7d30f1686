"""The options that price a result, and the command that prices a stored one again."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from control_plane.cli.common import JsonOption, print_json, with_groups
from control_plane.errors import BadInput, Infeasible, parse_option
from control_plane.spec.prices import BUNDLED_PRICES, Pricing, load_price_list, parse_daily_requests


def pricing(
    price_per_hour: Annotated[
        float | None,
        typer.Option(
            metavar="DOLLARS",
            help="What one machine like the measured one costs. Default: $0.05 a core, assumed.",
        ),
    ] = None,
    daily_requests: Annotated[
        str | None,
        typer.Option(metavar="N", help="The volume to price, such as 2M. Default: the trace's, else 1M."),
    ] = None,
    peak_factor: Annotated[
        float | None,
        typer.Option(metavar="X", help="The busiest rate over the mean. Default: the trace's, else 1."),
    ] = None,
    prices: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Hosted APIs' prices. 'headway cost --print-prices' shows the default."
        ),
    ] = None,
) -> Pricing:
    volume = None
    if daily_requests is not None:
        volume = parse_option("--daily-requests", parse_daily_requests, daily_requests)
    given = Pricing(price_per_hour, volume, peak_factor)
    return replace(given, hosted=load_price_list(prices)) if prices else given


@with_groups(given=pricing)
def cost(
    *,
    result: Annotated[
        Path | None,
        typer.Argument(metavar="RESULT.json", help="The file beside a report, or the output of --json."),
    ] = None,
    given: Pricing,
    print_prices: Annotated[
        bool, typer.Option("--print-prices", help="Print the bundled price list, to copy and edit.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Price a stored result again, for another volume or price, without tuning."""
    from control_plane.report.cost import estimate_cost
    from control_plane.report.cost_text import cost_summary
    from control_plane.report.stored import read_results

    if print_prices:
        print(BUNDLED_PRICES.read_text(encoding="utf-8"), end="")
        return
    if result is None:
        raise BadInput("name a result to price, such as model_repository/chat/reports/chat.json")
    results = read_results(result)
    if not any(stored.cost for stored in results):
        raise Infeasible(f"{result}: no rate met the SLA, so there is nothing to price; tune again first")
    documents = []
    for stored in results:
        estimate = estimate_cost(stored.cost.basis, stored.cost.completing(given)) if stored.cost else None
        documents.append({"model": stored.model, "cost": estimate and asdict(estimate)})
        Console(stderr=as_json).print(cost_summary(stored.model, estimate))
    if as_json:
        print_json(models=documents)
