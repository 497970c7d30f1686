"""A tune's report: the answer, and the order of what backs it."""

from collections.abc import Sequence

from control_plane.report import answer, findings, sections, tune_rivals, tune_trials
from control_plane.report.blocks import Figure, Page
from control_plane.report.cost import Estimate
from control_plane.report.cost_text import cost_section
from control_plane.report.deploy import deploy_commands
from control_plane.report.formats import CANNOT_MEET, amount, counted, duration, rate, ratio
from control_plane.spec.prices import Pricing
from control_plane.tuning.result import TuneResult


def tune_page(result: TuneResult, pricing: Pricing, sla_options: Sequence[str]) -> Page:
    setup, proof, cost = result.setup, result.proof, findings.tune_cost(result, pricing)
    shown = proof or (result.trials[-1].trial if result.trials else None)
    which = "the live requests at the goodput" if proof else "the last trial"
    written = f"The tuned config is {result.config}." if result.config else "No config file was written."
    method = (
        "Headway profiles the model, simulates settings, and runs the best live. "
        f"This tune ran {counted(len(result.trials), 'live trial')}, which also calibrate the simulator."
    )
    return Page(
        kind="Tune",
        model=setup.model,
        sla=setup.sla,
        answer=_headline(result),
        targets=str(setup.mix),
        tone="good" if proof else "bad",
        figures=_figures(result, cost),
        facts=answer.facts(result),
        commands=deploy_commands(result, sla_options),
        settings=[(key, str(value)) for key, value in result.settings.items()],
        error=str(result.error) if result.error else None,
        warnings=findings.tune_warnings(result),
        notes=result.notes,
        sections=[
            *tune_trials.latency_section(result),
            *(sections.classes_section(setup, shown) if shown else []),
            *tune_rivals.frontier_section(result),
            *(sections.inside_sections(setup, shown, which) if shown else []),
            *tune_trials.predictions_section(result),
            *tune_rivals.comparisons_section(result),
            *sections.diff_section(result.config_texts, written),
            *([cost_section(cost)] if cost else []),
            *tune_trials.trials_section(result),
            sections.method_section(setup, result.seconds, method),
        ],
    )


def _headline(result: TuneResult) -> str:
    model, sla = result.setup.model, result.setup.sla
    if result.proof:
        return f"{model} carries {rate(result.proof.rate_rps)} within the SLA ‘{sla}’."
    if result.error:
        return f"The tune of {model} ended before it had a goodput for the SLA ‘{sla}’."
    return f"{model} cannot meet the SLA ‘{sla}’, even under a light load, so no config was written."


def _figures(result: TuneResult, cost: Estimate | None) -> list[Figure]:
    if not (proof := result.proof):
        return [
            Figure(
                f"Nearest {name}",
                duration(limit_s * 1e3),
                "a target that a light load meets",
                "measured" if result.nearest_is_live else "simulated",
            )
            for name, limit_s in result.nearest_targets_s.items()
        ]
    detail = f"requests/s; {answer.interval(result.goodput_interval_rps)}"
    return [
        Figure("Goodput", amount(proof.rate_rps), detail, result.evidence),
        sections.attainment_figure(proof),
        *_gain(result, proof.rate_rps),
        *([sections.cost_figure(cost)] if cost else []),
    ]


def _gain(result: TuneResult, goodput_rps: float) -> list[Figure]:
    if answer.PREVIOUS not in result.comparisons:
        return []
    if answer.kept_previous(result):
        label, value, detail = "Previous config", "Kept", "nothing beat it"
    elif not result.previous_rps:
        label, value, detail = "Previous config", "Misses", f"it {CANNOT_MEET}"
    else:
        label, value = "Gain", ratio(goodput_rps, result.previous_rps)
        detail = f"the goodput of the previous config, {rate(result.previous_rps)}"
    # The previous config's goodput is never proven, even when the new one is.
    return [Figure(label, value, detail, "estimated" if result.previous_is_live else "simulated")]
