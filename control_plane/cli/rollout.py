"""`apply` and `rollback`, which ask a running gateway."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from control_plane.cli.common import (
    DEFAULT_SERVER,
    ConfigNameOption,
    JsonOption,
    ServerOption,
    parse_option,
    print_json,
    progress,
    triton_address,
)
from control_plane.errors import BadInput, HeadwayError, Infeasible
from control_plane.spec.names import checked_name

ModelOption = Annotated[str, typer.Option(metavar="M", help="A model that the gateway serves.")]


def apply(
    model: ModelOption,
    sla: Annotated[
        list[str] | None, typer.Option(metavar="NAME|FILE", help="The SLA whose tuned config is applied.")
    ] = None,
    config_name: ConfigNameOption = None,
    file: Annotated[Path | None, typer.Option(help="A config.pbtxt to apply instead.")] = None,
    recommended: Annotated[
        bool, typer.Option("--recommended", help="What the feedback loop recommends.")
    ] = False,
    version: Annotated[
        int | None, typer.Option(min=1, max=2**31, help="The model's version to serve.")
    ] = None,
    probation: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long it is watched. Default: the gateway's.")
    ] = None,
    repository: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where the tuned config is. Default: with the gateway.")
    ] = None,
    server: ServerOption = DEFAULT_SERVER,
    as_json: JsonOption = False,
) -> None:
    """Try a config or a version on one replica, and keep it only if attainment holds."""
    from control_plane.api.client import call

    model, name = parse_option("--model", checked_name, model), ""
    if config_name is not None:
        name = parse_option("--config-name", checked_name, config_name)
    elif sla:
        from control_plane.spec.mix import load_agreements

        # Only its name is needed, so a tuned config may be named without its SLA's file at hand.
        is_a_name = len(sla) == 1 and not Path(sla[0]).is_file() and ":" not in sla[0] and "/" not in sla[0]
        name = _name_of(sla[0]) if is_a_name else load_agreements(sla).name
    if bool(name) + bool(file) + recommended > 1 or not (name or file or recommended or version):
        raise BadInput(
            "say what to apply: one of --sla, --config-name, --file and --recommended, or --version"
        )
    texts = _read_configs(model, name, file, repository) if file or (name and repository) else {}
    name = _name_of(file.stem, "file") if file else name
    fields = {"config_name": name, "configs": texts, "recommended": recommended, "probation": probation}
    result = _follow(
        call(triton_address(server, "--server"), "Apply", model=model, version=version, **fields), as_json
    )
    if result.outcome != "kept":
        kind = Infeasible if result.outcome == "rolled back" else HeadwayError
        raise kind(f"{model}: {result.summary} was not kept ({result.outcome}): {result.reason}")


def rollback(model: ModelOption, server: ServerOption = DEFAULT_SERVER, as_json: JsonOption = False) -> None:
    """Go back to the config before the last apply, or call off an apply that is under way."""
    from control_plane.api.client import call

    model = parse_option("--model", checked_name, model)
    result = _follow(call(triton_address(server, "--server"), "Rollback", model=model), as_json)
    if result.outcome == "failed":
        raise HeadwayError(f"{model}: {result.reason}")


def _read_configs(model: str, name: str, file: Path | None, root: Path | None) -> dict[str, str]:
    from control_plane.spec.text import decode_text, read_bytes
    from control_plane.triton.configs import MAX_CONFIG_BYTES, config_text, parse_config
    from control_plane.triton.repository import Repository

    if file:
        configs = {model: parse_config(decode_text(read_bytes(file, MAX_CONFIG_BYTES), str(file)), file)}
    else:
        configs = Repository.open(root).tuned_configs(model, name)
    return {each: config_text(config) for each, config in configs.items()}


def _name_of(written: str, otherwise: str | None = None) -> str:
    from control_plane.spec.sla import PRESETS

    try:
        return written.lower() if written.lower() in PRESETS else checked_name(written)
    except ValueError as error:
        if otherwise:
            return otherwise
        raise BadInput(f"--sla: {error}") from None


def _follow(events: Iterable[Any], as_json: bool) -> Any:
    for event in events:
        if event.progress:
            progress(event.progress)
    result = event.result
    if as_json:
        print_json(**{each.name: getattr(result, each.name) for each in result.DESCRIPTOR.fields})
    else:
        print(f"{result.model}: {result.summary}: {result.outcome} ({result.reason})")
    return result
