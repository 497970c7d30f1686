"""Results for the terminal. Everything is `Text`, so that no name is read as markup."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from control_plane.report import findings
from control_plane.report.cost import Estimate
from control_plane.report.cost_text import cost_line, terminal_table, terms_line
from control_plane.report.documents import result_path
from control_plane.report.findings import deploy_commands
from control_plane.report.formats import (
    counted,
    duration,
    latencies,
    latency_name,
    percent,
    printable,
    rate,
    settings,
    varying_keys,
)
from control_plane.report.sweep_page import brief_table
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.spec.prices import Pricing
from control_plane.tuning.commands.compare_policies import PolicyComparison, PolicyResult
from control_plane.tuning.result import Setup, SweepResult, Trial, TuneResult, VerifyResult
from control_plane.tuning.storage.profiles import NamedProfile

Rows = list[tuple[str, str]]
_POLICY_LATENCIES = ("ttft_p50", "ttft_p99", "tpot_p50", "tpot_p99")


def tune_summary(result: TuneResult, pricing: Pricing, sla_options: Sequence[str] = ()) -> Group:
    setup, proof = result.setup, result.proof
    rows: Rows = [("targets", str(setup.mix))]
    if proof:
        sureness = f"{result.evidence}; {findings.interval(result.goodput_interval_rps)}"
        headline = f"{rate(proof.rate_rps)} within the SLA '{setup.sla}' ({sureness})"
        leading = [*findings.facts(result), *deploy_commands(result, sla_options)]
        rows = [
            *((label.lower(), text) for label, text in leading),
            *rows,
            ("settings", settings(result.settings)),
            *_trial_rows(setup, proof),
            ("without batching", _unbatched(result)),
            *_cost_rows(findings.tune_cost(result, pricing)),
            ("config", str(result.config or "not written")),
        ]
    elif result.error:
        trials = counted(len(result.trials), "live trial")
        headline = f"the tune for the SLA '{setup.sla}' ended early, after {trials}"
    else:
        headline = f"the SLA '{setup.sla}' cannot be met"
        rows.append(("nearest target", findings.nearest_targets(result)))
        rows += [(label.lower(), text) for label, text in findings.facts(result)]
    rows.append(("report", str(result_path(setup, ".html"))))
    return _summary(result, headline, proof is not None, rows, findings.tune_warnings(result))


def verify_summary(result: VerifyResult) -> Group:
    rows: Rows = []
    if not result.error:
        rows = [
            ("evidence", findings.verify_evidence(result)),
            ("goodput", findings.verify_goodput(result)),
            ("verified", findings.verified(result)),
            ("gateway workers", findings.workers(result)),
            ("limited by", findings.LIMITS[result.limited_by]),
        ]
    rows += [("targets", str(result.setup.mix)), ("settings", settings(result.settings))]
    rows += _trial_rows(result.setup, result.sample) if result.sample else []
    rows.append(("config", str(result.config or "")))
    return _summary(result, findings.verdict(result), findings.verify_failure(result) is None, rows, [])


def sweep_summary(result: SweepResult, pricing: Pricing) -> Group:
    setup, best = result.setup, result.best
    rows: Rows = [("targets", str(setup.mix))]
    if best:
        headline = f"{rate(best.rate_rps)} within the SLA '{setup.sla}'"
        rows += [("settings", settings(best.settings)), *_trial_rows(setup, best.trial)]
        rows += _cost_rows(findings.sweep_cost(result, pricing))
    elif any(point.rate_rps for point in result.points):
        headline = f"no rate that was tried met the SLA '{setup.sla}'"
    else:
        headline = (
            f"{counted(len(result.points), 'point')} measured, with no open-loop rate to judge by the SLA"
        )
    if result.error:
        headline += " (the sweep is incomplete)"
    rows += [("report", str(result_path(setup, ".html"))), ("table", str(result_path(setup, ".csv")))]
    went_well = best is not None or not (result.error or any(point.rate_rps for point in result.points))
    varying = varying_keys([point.settings for point in result.points])
    tables: list[RenderableType] = []
    for config in findings.swept_configs(result):
        if varying:
            name = settings(config.settings, varying) + (" (existing)" if config.is_existing else "")
            tables.append(Text(printable(name), "bold"))
        tables.append(terminal_table(brief_table(setup, config.points, best)))
    return Group(*tables, _summary(result, headline, went_well, rows, findings.sweep_warnings(result)))


def policies_table(
    results: list[PolicyResult],
    profile: NamedProfile,
    comparison: PolicyComparison,
    rate_rps: float | None,
    notes: Sequence[str],
) -> Group:
    table = Table("policy", box=None, pad_edge=False)
    times = (f"{latency_name(key)} ms" for key in _POLICY_LATENCIES)
    for name in ("goodput/s", "bound/s", "attainment", *times, "cap", "budget", "preempts"):
        table.add_column(name, justify="right")
    for result in sorted(results, key=lambda result: -result.goodput_rps):
        table.add_row(
            result.policy,
            f"{result.goodput_rps:.3g}",
            f"{result.bound_rps:.3g}",
            f"{result.point.attainment:.1%}",
            *(f"{result.point.latencies_ms[name]:,.0f}" for name in _POLICY_LATENCIES),
            str(result.settings["max_running_requests"]),
            str(result.settings["step_token_budget"]) if POLICIES[result.policy].cuts_prompts else "-",
            "no" if "preemption" in result.settings else "yes",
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


def _summary(
    result: TuneResult | VerifyResult | SweepResult,
    headline: str,
    went_well: bool,
    rows: Rows,
    warnings: list[str],
) -> Group:
    rows = [*rows, ("took", duration(result.seconds * 1e3))]
    lines: list[RenderableType] = [
        Text(printable(f"{result.setup.model}: {headline}"), "bold green" if went_well else "bold red"),
        *(
            Text.assemble((printable(f"  {label:<17} "), "dim"), printable(text))
            for label, text in rows
            if text
        ),
        *(Text(printable(f"  {note}")) for note in result.notes),
        *(Text(printable(f"  {warning}"), "yellow") for warning in warnings),
    ]
    return Group(*lines)


def _trial_rows(setup: Setup, trial: Trial) -> Rows:
    interval = findings.attainment_interval(trial)
    rows = [("attainment", f"{percent(trial.attainment)} of {trial.requests:,} requests ({interval})")]
    if len(setup.mix.classes) > 1:
        wanted = {sla_class.name: findings.wanted_share(sla_class.targets) for sla_class in setup.mix.classes}
        for result in trial.classes:
            if share := wanted.get(result.name):
                seen = f"{percent(result.attainment)} of {result.requests:,} requests"
                rows.append((f"  {result.name}", f"{seen} (SLA: {share})"))
    return [*rows, ("latency", latencies(trial.latencies_ms))]


def _unbatched(result: TuneResult) -> str:
    if not (unbatched := result.comparisons.get(findings.NO_BATCHING)):
        return ""
    if unbatched.settings == result.settings:
        return "the same settings"
    return f"{findings.carried(findings.goodputs_rps(result)[findings.NO_BATCHING])} (simulated)"


def _cost_rows(cost: Estimate | None) -> Rows:
    return [("cost", cost_line(cost)), ("  for", terms_line(cost))] if cost else []
