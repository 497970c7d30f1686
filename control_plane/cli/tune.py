from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from control_plane.cli.common import (
    ConfigNameOption,
    JsonOption,
    ModelsOption,
    RepositoryOption,
    TritonBinaryOption,
    parse_option,
    print_json,
    progress,
)
from control_plane.errors import BadInput, HeadwayError, Infeasible
from control_plane.spec.names import checked_name
from control_plane.spec.sla import load_sla
from control_plane.spec.units import parse_duration_s
from control_plane.spec.workload import Workload, load_workload

LEAST_BUDGET_S = 10


def tune(
    sla: Annotated[
        list[str], typer.Option(metavar="NAME|FILE", help="chat, documents, analytics, or an SLA file.")
    ],
    workload: Annotated[Path | None, typer.Option(metavar="FILE", help="The traffic to tune for.")] = None,
    budget: Annotated[str, typer.Option(metavar="TIME", help="The most time to spend on each model.")] = "6m",
    models: ModelsOption = None,
    repository: RepositoryOption = None,
    config_name: ConfigNameOption = None,
    triton_binary: TritonBinaryOption = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes arrivals and inputs repeatable.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Find the settings that carry the most traffic within an SLA, and prove them live."""
    # Imported here, so that other commands and bad options need not wait for SciPy and gRPC.
    from control_plane.export.install import export_missing
    from control_plane.report import tune_summary
    from control_plane.triton.launch import require_startable
    from control_plane.triton.repository import Repository
    from control_plane.tuning import tuner

    if len(sla) > 1:
        raise BadInput("--sla: tune takes one SLA; run it once for each")
    agreement = load_sla(sla[0])
    traffic = load_workload(workload) if workload else Workload()
    budget_s = parse_option("--budget", parse_duration_s, budget)
    if budget_s < LEAST_BUDGET_S:
        raise BadInput(
            f"--budget: {budget} is too short to load and measure a model: give {LEAST_BUDGET_S}s or more"
        )
    name = agreement.name if config_name is None else parse_option("--config-name", checked_name, config_name)
    opened = Repository.open(repository)
    jobs = tuner.plan_jobs(opened, agreement, traffic, models or [], name, triton_binary, seed)
    require_startable(triton_binary)
    export_missing(opened, [job.model for job in jobs], progress)
    tuner.refuse_oversized_workloads(jobs)

    documents = []
    failures: list[HeadwayError] = []
    for job in jobs:
        try:
            result = tuner.tune(job, agreement.name, budget_s, progress)
        except HeadwayError as error:
            # One model's trouble must not cost the others their results.
            failures.append(error)
            continue
        report = opened.report_path(job.model, name)
        tune_summary.write_report(result, report)
        documents.append(tune_summary.as_json(result, report))
        Console(stderr=as_json, soft_wrap=True).print(tune_summary.summary(result))
        if not result.feasible:
            failures.append(Infeasible(tune_summary.infeasible_message(result)))
    if as_json:
        print_json(sla=agreement.name, models=documents)
    if failures:
        gravest = max(failures, key=lambda error: error.exit_status)
        raise type(gravest)("\n".join(map(str, failures)))
