import multiprocessing
import signal
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from control_plane.cli.common import (
    JsonOption,
    RepositoryOption,
    SlasOption,
    WorkloadOption,
    print_json,
    progress,
    with_groups,
)
from control_plane.cli.workload import chosen_workload, trace_options
from control_plane.errors import BadInput, brief, suggest
from control_plane.keeper import die_with_parent
from control_plane.machine import usable_cores
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.spec.mix import load_sla_mix
from control_plane.spec.trace import TraceOptions

if TYPE_CHECKING:
    from control_plane.tuning.commands.compare_policies import PolicyComparison, PolicyResult


@with_groups(trace=trace_options)
def simulate(
    *,
    profile: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="a100-7b, a tuned LLM's name, or its profile.json.")
    ],
    sla: SlasOption,
    workload: WorkloadOption = None,
    policies: Annotated[
        list[str] | None, typer.Option("--policy", metavar="P", help="Repeatable. Default: all of them.")
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="R", help="Requests a second. Default: each policy's goodput.")
    ] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=V", help="A setting to fix; repeatable.")
    ] = None,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=1_000_000, metavar="N", help="Default: the whole trace, or 3,000."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of arrivals, lengths and classes.")] = 0,
    repository: RepositoryOption = None,
    trace: TraceOptions,
    as_json: JsonOption = False,
) -> None:
    """Compare an LLM's step policies in simulation, with no server."""
    from control_plane.report.documents import policies_document
    from control_plane.report.terminal import policies_table
    from control_plane.tuning.commands.compare_policies import PolicyComparison
    from control_plane.tuning.request import check_rate
    from control_plane.tuning.storage.profiles import find_profile

    names = list(dict.fromkeys(name.strip().lower() for p in policies or POLICIES for name in p.split(",")))
    if unknown := [name for name in names if name not in POLICIES]:
        raise BadInput(f"--policy: there is no policy {brief(unknown[0])}: {suggest(unknown[0], POLICIES)}")
    fixed = {key.strip(): value for key, _, value in (option.partition("=") for option in settings or [])}
    if "policy" in fixed:
        raise BadInput("--set: choose policies with --policy")
    check_rate(rate)
    found = find_profile(profile, repository)
    mix = load_sla_mix(sla).checked_mix(found.model, streaming=True)
    traffic = chosen_workload(workload, trace).for_model(found.model)
    found.performance.limits.refuse_oversized(traffic, profile)
    comparison = PolicyComparison.of(found.performance, traffic, mix, fixed, requests, seed)
    progress(f"simulating {len(comparison.schedule):,} requests")
    results = []
    for result in _compare(comparison, names, rate):
        progress(f"{result.policy}: {result.goodput_rps:.3g} requests/s")
        results.append(result)
    notes = traffic.replay.notes if traffic.replay else []
    Console(stderr=as_json, width=150).print(policies_table(results, found, comparison, rate, notes))
    if as_json:
        print_json(**policies_document(results, found, comparison, notes))


def _compare(
    comparison: "PolicyComparison", names: list[str], rate: float | None
) -> Iterator["PolicyResult"]:
    run = partial(comparison.run, rate_rps=rate)
    if (workers := min(usable_cores(), len(names))) == 1:
        yield from map(run, names)
        return
    with multiprocessing.get_context("fork").Pool(workers, _become_worker) as pool:
        yield from pool.imap(run, names)


def _become_worker() -> None:
    """Ctrl-C is the parent's to report."""
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
