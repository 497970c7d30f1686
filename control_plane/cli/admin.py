"""`apply`, `rollback` and `status`, which ask a running gateway."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from control_plane.cli.common import (
    DEFAULT_SERVER,
    ConfigNameOption,
    JsonOption,
    ModelsOption,
    ServerOption,
    print_json,
    progress,
    triton_address,
)
from control_plane.errors import BadInput, HeadwayError, Infeasible, brief, parse_option, suggest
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
        from control_plane.spec.mix import load_sla_mix

        # Only its name is needed, so a tuned config may be named without its SLA's file at hand.
        is_a_name = len(sla) == 1 and not Path(sla[0]).is_file() and ":" not in sla[0] and "/" not in sla[0]
        name = _name_of(sla[0]) if is_a_name else load_sla_mix(sla).name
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
        configs = {model: parse_config(decode_text(read_bytes(file, MAX_CONFIG_BYTES)), file)}
    else:
        configs = Repository.open(root).tuned_configs(model, name)
    return {member: config_text(config) for member, config in configs.items()}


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
        print_json(**{field.name: getattr(result, field.name) for field in result.DESCRIPTOR.fields})
    else:
        print(f"{result.model}: {result.summary}: {result.outcome} ({result.reason})")
    return result


def status(
    server: ServerOption = DEFAULT_SERVER,
    models: ModelsOption = None,
    changes: Annotated[
        int, typer.Option(min=1, max=1000, help="How many of the latest changes to show.")
    ] = 10,
    as_json: JsonOption = False,
) -> None:
    """Show a running gateway's models, replicas and latest changes."""
    from control_plane.api.client import call
    from control_plane.gateway.frontends.kserve.message_json import message_json

    (answer,) = call(
        triton_address(server, "--server"), "GetStatus", most_changes=1000 if models else changes
    )
    fields = message_json(answer)
    known = [served["name"] for served in fields["models"]]
    for model in models or ():
        if model not in known:
            raise BadInput(f"the gateway has no model {brief(model)}: {suggest(model, known)}")
    fields["models"] = [served for served in fields["models"] if served["name"] in (models or known)]
    fields["changes"] = [change for change in fields["changes"] if not models or change["model"] in models][
        :changes
    ]
    if as_json:
        print_json(**fields)
    else:
        print("\n".join(_lines(fields)))


def _lines(fields: dict[str, Any]) -> list[str]:
    from control_plane.report.formats import percent, printable

    ready, loop = "ready" if fields["ready"] else "not ready", "on" if fields["feedback"] else "off"
    lines = [
        f"Headway {fields['version']} is {ready}; {fields['open_requests']} requests open; feedback {loop}"
    ]
    if fields["settings_error"]:
        lines.append(f"warning: the earlier settings are still in force: {fields['settings_error']}")
    if fields.get("redis_up") is False:
        lines.append("warning: Redis is not reachable, so this gateway is using its own limits and cache")
    lines += [f"warning: {fields[key]}" for key in ("history_error", "batches_error") if fields[key]]
    if fields["restarts"]:
        lines.append("warning: restarts of Triton: {restarts}; the last at {last_restart}".format(**fields))
    if rollout := fields.get("rollout"):
        lines.append("rolling out {name} to {model}: {progress}".format(**rollout))
    lines += ["", "Models"]
    for served in fields["models"]:
        facts = [
            f"version {', '.join(served['versions'])}" if served["ready"] else "not ready",
            *filter(None, [served["trouble"]]),
            f"config: {served['applied'] or served['tuned_sla'] or 'its own'}",
            f"{served['in_flight']} of {served['max_in_flight']} in flight, {served['queued']} queued",
            *(f"{sla} {percent(share)}" for sla, share in served["attainment"].items()),
            *(f"{setting} is now {value}" for setting, value in served["adjusted"].items()),
            *([f"recommended: {served['recommended']}"] if served["recommended"] else []),
        ]
        lines.append(f"  {served['name']}: {'; '.join(facts)}")
    lines += ["", f"Replicas ({fields['replicas_needed']} needed)"]
    for replica in fields["replicas"]:
        reserved = f"; reserved for {', '.join(replica['reserved_for'])}" if replica["reserved_for"] else ""
        state = f"{replica['trouble'] or 'up'}; {replica['in_flight']} in flight{reserved}"
        lines.append(f"  {replica['address']}: {state}")
    lines += ["", "Batches"] if fields["batches"] else []
    for batch in fields["batches"]:
        facts = [
            "{status}, {completed} of {total} done, {failed} failed".format(**batch),
            f"expected to end at {batch['expected_end']}" if batch["expected_end"] else "",
            f"expires at {batch['expires_at']}",
            "raised" * batch["is_raised"],
            batch["trouble"],
        ]
        lines.append(
            f"  {batch['id']} ({batch['tenant']}, {batch['model']}): {'; '.join(filter(None, facts))}"
        )
    lines += ["", "Changes, the newest first"] if fields["changes"] else []
    lines += [
        "  {at:.19} {model} {kind}: {summary}: {outcome} ({reason})".format(**change)
        + (f"; {change['changed']}" if change["changed"] else "")
        for change in fields["changes"]
    ]
    return [printable(line) for line in lines]
