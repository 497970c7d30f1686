"""A cost in words and tables, for the report and the terminal alike."""

import rich.box
import rich.table
from rich.console import Group
from rich.text import Text

from control_plane.report.blocks import Row, Section, Table
from control_plane.report.cost import ASSUMED_DOLLARS_PER_CORE_HOUR, DAYS_PER_MONTH, Estimate, Fleet, Term
from control_plane.report.formats import CANNOT_MEET, MISSING, amount, counted, dollars, printable, rate


def cost_line(cost: Estimate) -> str:
    bill = cost.batched.bill
    unit = (
        f"{dollars(bill.per_million_requests)} per million requests"
        if bill.per_million_tokens is None
        else f"{dollars(bill.per_million_tokens)} per million tokens"
    )
    line = f"{_monthly(cost.batched)}, {unit}"
    if cost.unbatched and cost.unbatched.replicas == cost.batched.replicas:
        return f"{line}; at this volume, the same without batching (simulated)"
    if cost.unbatched:
        return f"{line}; without batching {_monthly(cost.unbatched)} (simulated)"
    return (
        line if cost.basis.unbatched_rps is None else f"{line}; without batching it {CANNOT_MEET} (simulated)"
    )


def terms_line(cost: Estimate) -> str:
    return ", ".join(f"{value}{_origin(term, flag)}" for _, value, term, flag in _terms(cost))


def cost_section(cost: Estimate) -> Section:
    facts = [(label, f"{value}{_origin(term, flag)}") for label, value, term, flag in _terms(cost)]
    basis = cost.basis
    if basis.tokens:
        tokens = f"{amount(basis.prompt_tokens or 0)} tokens in, {amount(basis.output_tokens or 0)} out"
        facts.append(("Mean request", tokens))
    notes = [
        f"Replicas are the peak of {rate(cost.peak_rps)} over one replica's goodput, rounded up, and run all "
        f"month ({DAYS_PER_MONTH} days). At full load is the cost if a replica were never idle."
    ]
    if basis.cores and cost.price_per_hour.source == "assumed":
        notes.append(
            f"The assumed price is {dollars(ASSUMED_DOLLARS_PER_CORE_HOUR)} a core-hour, "
            f"for {counted(basis.cores, 'core')}."
        )
    if not basis.tokens:
        notes.append(
            "Hosted APIs are priced by the token and this model has none, so only their list is shown."
        )
    elif not basis.output_tokens:
        notes.append("This model generates no tokens, so hosted APIs are priced by their input alone.")
    notes.append(
        f"Models differ in quality, so the hosted APIs are not like for like. Their prices are dated "
        f"{cost.hosted_dated}; use your own with --prices."
    )
    return Section(
        "Cost",
        ["estimated"],
        f"{cost_line(cost)}.",
        facts=facts,
        tables=[_fleets(cost), _hosted(cost)],
        notes=notes,
    )


def cost_summary(model: str, cost: Estimate | None) -> Group:
    if cost is None:
        return Group(Text(printable(f"{model}: no rate met the SLA, so there is nothing to price"), "red"))
    section = cost_section(cost)
    return Group(
        Text(printable(f"{model}: {cost_line(cost)}"), "bold green"),
        *(Text.assemble((f"  {label.lower():<18}", "dim"), value) for label, value in section.facts),
        *map(terminal_table, section.tables),
        *(Text(printable(note), "dim") for note in section.notes),
    )


def terminal_table(table: Table) -> rich.table.Table:
    shown = rich.table.Table(box=rich.box.SIMPLE_HEAD, collapse_padding=True)
    for column, name in enumerate(table.header):
        is_text = column in table.text_columns
        # Folded, since a number that is cut short reads as another number.
        shown.add_column(Text(printable(name)), justify="left" if is_text else "right", overflow="fold")
    for row in table.rows:
        style = {"good": "green", "bad": "red"}.get(row.tone)
        shown.add_row(*(Text(printable(cell)) for cell in row.cells), style=style)
    return shown


def _monthly(fleet: Fleet) -> str:
    return f"{dollars(fleet.bill.per_month)} a month on {counted(fleet.replicas, 'replica')}"


def _terms(cost: Estimate) -> list[tuple[str, str, Term, str]]:
    price, volume, peak = cost.price_per_hour, cost.daily_requests, cost.peak_factor
    return [
        ("Price", f"{dollars(price.value)} a replica-hour", price, "--price-per-hour"),
        ("Volume", f"{amount(volume.value)} requests a day", volume, "--daily-requests"),
        ("Peak", f"a peak of {amount(peak.value)}× the mean", peak, "--peak-factor"),
    ]


def _origin(term: Term, flag: str) -> str:
    return {"given": "", "trace": " (from the trace)", "assumed": f" (assumed; set {flag})"}[term.source]


def _fleets(cost: Estimate) -> Table:
    def column(fleet: Fleet) -> dict[str, str]:
        cells = {
            "Goodput of a replica": rate(fleet.goodput_rps),
            "Replicas": f"{fleet.replicas:,}",
            "Mean utilization": f"{fleet.utilization:.0%}",
            "A month": dollars(fleet.bill.per_month),
            "Per million requests": dollars(fleet.bill.per_million_requests),
            "Per million requests, at full load": dollars(fleet.at_full_load.per_million_requests),
        }
        if cost.basis.tokens:
            cells["Per million tokens"] = dollars(fleet.bill.per_million_tokens)
            cells["Per million tokens, at full load"] = dollars(fleet.at_full_load.per_million_tokens)
        return cells

    columns = {"At the measured rate": column(cost.batched)}
    if cost.basis.unbatched_rps is not None:
        missed = {"Goodput of a replica": CANNOT_MEET}
        columns = {
            "With batching": column(cost.batched),
            "Without batching (simulated)": column(cost.unbatched) if cost.unbatched else missed,
        }
    rows = [
        Row(
            [label, *(cells.get(label, MISSING) for cells in columns.values())],
            "good" if label == "A month" else "",
        )
        for label in column(cost.batched)
    ]
    return Table(["On your machines", *columns], rows)


def _hosted(cost: Estimate) -> Table:
    header = [f"Hosted API, {cost.hosted_dated}", "1M tokens in", "1M tokens out"]
    if cost.basis.tokens:
        header += ["1M requests", "A month"]
    rows = []
    for api in cost.hosted:
        prices = [api.input_per_million_tokens, api.output_per_million_tokens]
        prices += [api.bill.per_million_requests, api.bill.per_month] if api.bill else []
        rows.append(Row([api.name, *map(dollars, prices)]))
    return Table(header, rows)
