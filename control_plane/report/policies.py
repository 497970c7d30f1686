"""A comparison of step policies, as a table and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from control_plane.scheduling.steps.policies import POLICIES
from control_plane.tuning.commands.compare_policies import PolicyComparison, PolicyResult
from control_plane.tuning.storage.profiles import NamedProfile

_LATENCIES = ("ttft_p50", "ttft_p99", "tpot_p50", "tpot_p99")


def policies_document(
    results: list[PolicyResult], profile: NamedProfile, comparison: PolicyComparison, notes: Sequence[str]
) -> dict[str, Any]:
    return {
        "profile": profile.name,
        "estimate": profile.is_estimate,
        "requests": len(comparison.schedule),
        "bound_rps": max(each.bound_rps for each in results),
        "notes": list(notes),
        "policies": list(map(_policy_fields, results)),
    }


def _policy_fields(result: PolicyResult) -> dict[str, Any]:
    fields = asdict(result)
    fields |= fields.pop("point") | {"attainment": result.point.attainment}
    latencies = {f"{name}_ms": ms for name, ms in fields.pop("latencies_ms").items()}
    return fields | latencies


def policies_table(
    results: list[PolicyResult],
    profile: NamedProfile,
    comparison: PolicyComparison,
    rate_rps: float | None,
    notes: Sequence[str],
) -> Group:
    table = Table("policy", box=None, pad_edge=False)
    for name in ("goodput/s", "bound/s", "attainment", *(f"{n.replace('_', ' ')} ms" for n in _LATENCIES)):
        table.add_column(name, justify="right")
    for name in ("cap", "budget", "preempts"):
        table.add_column(name, justify="right")
    for each in sorted(results, key=lambda each: -each.goodput_rps):
        table.add_row(
            each.policy,
            f"{each.goodput_rps:.3g}",
            f"{each.bound_rps:.3g}",
            f"{each.point.attainment:.1%}",
            *(f"{each.point.latencies_ms[name]:,.0f}" for name in _LATENCIES),
            str(each.settings["max_running_requests"]),
            str(each.settings["step_token_budget"]) if POLICIES[each.policy].cuts_prompts else "-",
            "no" if "preemption" in each.settings else "yes",
        )
    source = "an estimate from published figures" if profile.is_estimate else "a measured profile"
    where = f"{rate_rps:g} requests/s" if rate_rps else "each policy's goodput"
    return Group(
        Text(f"Simulated: {len(comparison.schedule):,} requests on {profile.name}, {source}"),
        Text(f"Targets: {comparison.mix}\n"),
        table,
        Text(
            f"\nAttainment and latencies are at {where}. No policy is stable above the bound of its budget."
        ),
        *map(Text, notes),
    )
