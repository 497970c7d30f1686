import json
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from control_plane.cli.cost import cost, pricing
from control_plane.errors import BadInput, Infeasible
from control_plane.report.cost import Basis, Bill, Term, estimate_cost
from control_plane.report.cost_text import cost_line, cost_section, terms_line
from control_plane.report.formats import dollars
from control_plane.report.publish import publish_tune
from control_plane.spec.prices import Pricing, load_price_list
from tests.support.results import infeasible_result, tune_result

CHAT = Basis(goodput_rps=8, unbatched_rps=2.5, cores=4, prompt_tokens=400, output_tokens=100)


def run(*arguments):
    app = typer.Typer()
    app.command()(cost)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_the_arithmetic():
    # 864,000 a day is 10 a second, and 30 at the peak.
    estimate = estimate_cost(CHAT, Pricing(price_per_hour=0.9, daily_requests=864_000, peak_factor=3))
    batched, unbatched = estimate.batched, estimate.unbatched
    assert (batched.replicas, unbatched.replicas, batched.utilization) == (4, 12, 10 / 32)
    # 4 × $0.90 × 720 hours, for 25.92 million requests of 500 tokens.
    assert batched.bill == Bill(*map(pytest.approx, (2592, 100, 0.2)))
    assert unbatched.bill == Bill(*map(pytest.approx, (7776, 300, 0.6)))
    # $0.90 for the 28,800 requests of an hour.
    assert batched.at_full_load.per_million_requests == pytest.approx(31.25)
    # A million requests at $3 and $15 cost 400 × 3 + 100 × 15 = $2,700.
    assert {api.name: api.bill.per_million_requests for api in estimate.hosted} == pytest.approx(
        {"claude-3-5-sonnet": 2700, "haiku-3.5": 1000, "gpt-4o": 3500, "gpt-4o-mini": 120}
    )
    assert estimate.hosted[0].bill.per_month == pytest.approx(69_984)
    assert "assumed" not in terms_line(estimate)


def test_a_peak_that_just_fits_buys_no_spare_replica():
    assert estimate_cost(Basis(0.1), Pricing(daily_requests=8640, peak_factor=3)).batched.replicas == 3


def test_defaults_come_from_the_trace_or_are_marked_as_assumed():
    assumed = estimate_cost(CHAT, Pricing())
    assert (assumed.price_per_hour.value, assumed.daily_requests.value, assumed.peak_factor.value) == (
        0.2,
        1e6,
        1,
    )
    for flag in ("--price-per-hour", "--daily-requests", "--peak-factor"):
        assert f"assumed; set {flag}" in terms_line(assumed)
    traced = estimate_cost(Basis(8, trace_rate_rps=2, trace_peak_factor=5), Pricing())
    assert (traced.daily_requests, traced.peak_factor) == (Term(172_800, "trace"), Term(5, "trace"))
    assert (traced.price_per_hour, traced.batched.replicas) == (Term(1, "assumed"), 2)


def test_a_model_without_tokens_that_needs_batching():
    estimate = estimate_cost(Basis(8, unbatched_rps=0), Pricing())
    assert (estimate.unbatched, estimate.hosted[0].bill, estimate.batched.bill.per_million_tokens) == (
        None,
    ) * 3
    assert "per million requests; without batching it cannot meet the SLA" in cost_line(estimate)
    assert "priced by the token" in " ".join(cost_section(estimate).notes)


def test_small_sums_keep_their_digits():
    sums = (0, 0.6, 0.1004, 0.125, 0.0000347, 0.99999, 72, 1234.5)
    assert " ".join(map(dollars, sums)) == "$0.00 $0.60 $0.10 $0.125 $0.0000347 $1.00 $72.00 $1,234"


@pytest.mark.parametrize("written", ["2000000", "2e6", "2M", "2,000,000", "2_000_000", " 2000 k", "0.002B"])
def test_a_volume_as_people_write_it(written):
    assert pricing(None, written, None, None).daily_requests == 2_000_000


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        *(
            ((None, each, None), "--daily-requests")
            for each in ("", "0", "-5", "2,5M", "2.000", "nan", "1e99")
        ),
        *(((each, None, None), "--price-per-hour") for each in (-1, float("nan"), float("inf"))),
        ((None, None, 0.5), "--peak-factor"),
    ],
)
def test_a_bad_number_names_its_flag(options, flag):
    with pytest.raises(BadInput, match=flag):
        pricing(*options, None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("models: {a: {input: 1, output: 2}}", "dated: is missing"),
        ("dated: 2025.10\nmodels: {a: {input: 1, output: 2}}", "quotes"),
        ("dated: 2025\nmodels: {}", "from 1 to 200"),
        ("dated: 2025\nmodels: {a: {input: 1, outptu: 2}}", "did you mean 'output'"),
        ("dated: 2025\nmodels: {a: {input: '0,15', output: 2}}", "models.a.input: '0,15' is not a price"),
        ("dated: 2025\nmodels: {a: {input: -1, output: 2}}", "not a price"),
        ("dated: 2025\nmodels: {a: {input: yes, output: 2}}", "not a price"),
    ],
)
def test_a_bad_price_list_says_what_to_fix(tmp_path, text, words):
    (tmp_path / "prices.yaml").write_text(text)
    with pytest.raises(BadInput, match=words):
        load_price_list(tmp_path / "prices.yaml")


def test_a_stored_result_is_priced_again_with_an_edited_list(tmp_path):
    stored = publish_tune(tune_result(tmp_path), Pricing(price_per_hour=2))
    assert json.loads(run(stored["json"], "--json").stdout)["models"][0]["cost"] == stored["cost"]

    edited = run("--print-prices").stdout.replace("late 2024", "2025-03-01")
    (tmp_path / "prices.yaml").write_text(edited + "  'llama3:8b [/b]': {input: $0.50, output: 0}\n")
    result = run(stored["json"], "--daily-requests", "86.4M", "--prices", tmp_path / "prices.yaml", "--json")
    again = json.loads(result.stdout)["models"][0]["cost"]
    # 1,000 a second at 200 or 53.3 each, and still at $2 an hour.
    assert (again["batched"]["replicas"], again["unbatched"]["replicas"]) == (5, 19)
    assert (again["batched"]["bill"]["per_month"], again["hosted_dated"]) == (7200, "2025-03-01")
    assert again["hosted"][-1]["bill"]["per_million_requests"] == pytest.approx(20)
    assert "$7,200 a month on 5 replicas" in result.stderr and "llama3:8b [/b]" in result.stderr


@pytest.mark.parametrize(
    ("latencies_ms", "goodput_rps", "unbatched_rps", "evidence", "is_quoted"),
    [
        ({"ttft_p50": 200, "tpot_p50": 50}, 0.547, 0.0127, None, False),
        ({"ttft_p50": 200, "tpot_p50": 50}, 0.547, 0.0127, "proven", True),
        ({"ttft_p50": 200, "tpot_p50": 50}, 0.02, 0.0127, None, True),
        ({"latency_p50": 90}, 860, 20, None, True),
    ],
    ids=["all but idle", "a newer result", "as idle as the goodput", "a true 43-fold gain"],
)
def test_no_saving_is_quoted_from_a_stored_baseline_that_was_all_but_idle(
    tmp_path, latencies_ms, goodput_rps, unbatched_rps, evidence, is_quoted
):
    stored = json.loads((Path(__file__).parents[1] / "contract/samples/tune.json").read_text())
    stored |= {"latencies_ms": latencies_ms} | ({"evidence": evidence} if evidence else {})
    stored["cost"]["basis"] |= {
        "goodput_rps": goodput_rps,
        "unbatched_rps": unbatched_rps,
        "output_tokens": 24,
    }
    (tmp_path / "old.json").write_text(json.dumps(stored))
    result = run(tmp_path / "old.json", "--json")
    assert bool(json.loads(result.stdout)["models"][0]["cost"]["unbatched"]) == is_quoted
    assert ("cannot meet the SLA" in " ".join(result.stderr.split())) != is_quoted


def test_the_output_of_tune_is_priced_where_it_met_the_sla(tmp_path):
    met, missed = (publish_tune(make(tmp_path), Pricing()) for make in (tune_result, infeasible_result))
    # As PowerShell redirects it.
    (tmp_path / "out.json").write_text(json.dumps({"schema": 1, "models": [met, missed]}), "utf-16")
    models = json.loads(run(tmp_path / "out.json", "--json").stdout)["models"]
    assert [each["cost"] for each in models] == [met["cost"], None]
    with pytest.raises(Infeasible, match="nothing to price"):
        run(missed["json"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<html>", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ("[]", "not a result"),
        ('{"schema": 2}', "newer Headway"),
        ('{"schema": 1, "model": "m"}', "'cost' is missing"),
        ('{"schema": 1, "model": "m", "cost": {"basis": {"goodput_rps": 0}}}', "'cost.basis' is not valid"),
        ('{"schema": 1, "model": "m", "cost": {"basis": {"goodput_rps": NaN}}}', "'cost.basis' is not valid"),
    ],
    ids=range(7),
)
def test_another_file_is_refused(tmp_path, text, words):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(BadInput, match=words):
        run(tmp_path / "other.json")
