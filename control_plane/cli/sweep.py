from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from rich.console import Console

from control_plane.cli.common import JsonOption, parse_option, print_json, progress, with_groups
from control_plane.cli.cost import pricing
from control_plane.cli.tune_request import KeyVariableOption, UrlOption, api_key, api_url, tuning_options
from control_plane.errors import BadInput, brief
from control_plane.spec.prices import Pricing
from control_plane.spec.units import parse_duration_s

if TYPE_CHECKING:
    from control_plane.tuning.request import TuneRequest

Number = TypeVar("Number", int, float)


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
        result = run_sweep(request, grid, progress)
    else:
        result = sweep_url(request, grid, api_url(url), api_key(key_variable), progress)
    document = publish_sweep(result, prices, csv)
    Console(stderr=as_json, soft_wrap=True).print(sweep_summary(result, prices))
    if as_json:
        print_json(**document)
    if result.error:
        raise result.error


def _numbers(flag: str, kind: Callable[[str], Number], options: list[str]) -> tuple[Number, ...]:
    try:
        return tuple(kind(each) for option in options for each in option.split(","))
    except ValueError:
        raise BadInput(f"{flag}: {brief(' '.join(options))} should be numbers, such as 8 or 8,16") from None


def _settings(options: list[str]) -> dict[str, tuple[str, ...]]:
    settings: dict[str, tuple[str, ...]] = {}
    for option in options:
        key, _, written = option.partition("=")
        values = tuple(each.strip() for each in written.split(","))
        if not key.strip() or not all(values):
            raise BadInput(f"--set: {brief(option)} should be like instance_count=1,2")
        settings[key.strip()] = settings.get(key.strip(), ()) + values
    return settings
