import csv
import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from control_plane.errors import HeadwayError, Infeasible
from control_plane.report.charts import Point, frontier
from control_plane.report.publish import publish_sweep, tune_failure
from control_plane.spec.mix import Mix
from control_plane.spec.prices import PriceList, Pricing
from control_plane.tuning.result import Candidate, Comparison, LiveTrial, SweepResult, Trial, TuneResult
from tests.support.reports import publish
from tests.support.results import infeasible_result, setup, sweep_result, tune_result

MIX = ("chat:30", "documents:70")
HOSTILE = '</script><img src=x onerror="window.hit=1"><a href="//x.invalid">[/b]%{x}{{7*7}}</a>\x1b\udcff'
CRASH = HeadwayError("Triton stopped: out of memory")


def headings(page):
    return [each.strip() for each in re.findall("<h2>([^<]*)", page)]


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def hostile(result):
    """With the same text wherever a user or a server can put some."""

    def spoil(trial):
        classes = [replace(trial.classes[0], name=HOSTILE), *trial.classes[1:]]
        return replace(
            trial, verdict=HOSTILE, driver_trouble=HOSTILE, classes=classes, time_ms={HOSTILE: 1.0}
        )

    def spoil_all(runs):
        return [
            replace(each, settings={**each.settings, HOSTILE: f"{HOSTILE}{n % 2}"}, trial=spoil(each.trial))
            for n, each in enumerate(runs)
        ]

    first, *others = result.setup.mix.classes
    where = replace(
        result.setup,
        **dict.fromkeys(("model", "sla", "hardware", "triton_version"), HOSTILE),
        mix=Mix((replace(first, name=HOSTILE), *others)),
        traffic=replace(result.setup.traffic, description=HOSTILE),
    )
    texts = {HOSTILE: ("", HOSTILE)}
    result = replace(result, setup=where, notes=[HOSTILE], config_texts=texts, error=HeadwayError(HOSTILE))
    if isinstance(result, SweepResult):
        return replace(result, points=spoil_all(result.points))
    trials = spoil_all(result.trials)
    return replace(
        result, trials=trials, proof=trials[-1].trial, settings=trials[-1].settings, together_with=(HOSTILE,)
    )


def test_a_tune_leads_with_the_answer_and_has_every_section(tmp_path):
    result = tune_result(tmp_path)
    document, page, shown = publish(result)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chat.v2.html", "chat.v2.json"]
    assert "<h1>embed carries 200 requests/s within the SLA" in page
    assert headings(page) == [
        *("Latency against rate", "The frontier of candidates", "Batch sizes", "Where the time goes"),
        *("Predicted against measured", "Against the alternatives", "The config&#39;s diff", "Cost"),
        *("Live trials", "Method and hardware"),
    ]
    assert '<span class="added">+  preferred_batch_size: 16</span>' in page and "differ in quality" in page
    assert Path(document["report"]).read_text().count("* plotly.js v") == 1
    assert (document["goodput_rps"], document["attainment"], document["requests"]) == (200, 0.9995, 4000)
    assert document["unbatched"] == {"goodput_rps": pytest.approx(160 / 3), "simulated": True}
    assert [each["passed"] for each in document["trials"]] == [False, False, True, True]
    for words in (
        "53.3 requests/s (simulated)",
        "$72.00 a month",
        "profile was reused",
        document["report"],
    ):
        assert words in shown
    assert tune_failure(result) is None


def test_a_mix_of_streams_has_a_chart_for_each_class_and_target(tmp_path):
    document, page, shown = publish(tune_result(tmp_path, streaming=True, slas=MIX))
    assert re.findall("<figcaption>(.*)</figcaption>", page) == [
        *("chat: Time to first token, p99", "chat: Time per output token, p99"),
        *("documents: Time to first token, p95", "documents: Time per output token, p95"),
    ]
    assert re.findall(r'"SLA (\w+)"', page) == ["500ms", "100ms", "2s", "500ms"]
    assert [each["requests"] for each in document["classes"]] == [1200, 2800]
    assert re.search(r"documents +99.92% of 2,800 requests \(SLA: 95%\)", shown)


def test_warnings_reach_every_output(tmp_path):
    result = tune_result(tmp_path)
    proof = replace(result.proof, requests=40, met=40, driver_trouble="the load driver was the bottleneck")
    document, page, shown = publish(replace(result, proof=proof, trials=[LiveTrial({}, proof, {})]))
    for text in (" ".join(document["warnings"]), page, shown):
        assert "may carry more" in text and "small sample" not in text
    assert document["small_sample"]


def test_an_infeasible_tune_gives_the_nearest_target(tmp_path):
    result = infeasible_result(tmp_path)
    document, page, shown = publish(result)
    assert (document["feasible"], document["config"], document["goodput_rps"]) == (False, None, 0)
    assert (document["cost"], document["nearest_targets_ms"]) == (None, {"latency": 58})
    assert "cannot meet the SLA" in page and "58ms" in page and "latency 58ms" in shown
    failure = tune_failure(result)
    assert isinstance(failure, Infeasible) and str(failure).endswith("can be met is latency 58ms")


def test_a_failure_keeps_the_results_so_far(tmp_path):
    where = setup(tmp_path)
    for result, has_runs in (
        (TuneResult(where, 1.0, error=CRASH), False),
        (TuneResult(where, 1.0, trials=tune_result(tmp_path).trials[:1], error=CRASH), True),
        (SweepResult(where, 1.0, [], {}, error=CRASH), False),
        (SweepResult(where, 1.0, sweep_result(tmp_path).points[:1], {}, error=CRASH), True),
    ):
        document, page, _ = publish(result)
        assert document["error"] == str(CRASH) and str(CRASH) in page and "cannot meet" not in page
        assert ("Latency against rate" in headings(page)) == has_runs
    assert tune_failure(TuneResult(where, 1.0, error=CRASH)) is CRASH


@pytest.mark.parametrize("number", [0.0, math.inf, math.nan, np.float32(1.5)])
def test_odd_numbers_never_show_as_nan(tmp_path, number):
    times = {"latency_p50": number, "latency_p99": number}
    odd = Trial(number, 5, 5, True, "passed", times, None, number, [], {np.int64(1): np.int64(2)}, times)
    empty = Trial(1.0, 0, 0, False, "a request failed", {}, None)
    tune, sweep = tune_result(tmp_path), sweep_result(tmp_path)
    traffic = replace(tune.setup.traffic, prompt_tokens=number, rate_rps=number, peak_factor=number)
    trials = [LiveTrial({}, odd, times), LiveTrial({}, empty, {})]
    for result in (
        replace(
            tune,
            proof=odd,
            trials=trials,
            candidates=[Candidate({}, number, number)],
            evidence="estimated",
            goodput_interval_rps=(number, number),
            **dict.fromkeys(("predicted_rps", "previous_rps", "last_tuned_rps", "proof_budget_s"), number),
        ),
        replace(
            tune,
            setup=replace(tune.setup, traffic=traffic),
            comparisons=dict.fromkeys(tune.comparisons, Comparison({}, number, [])),
        ),
        replace(infeasible_result(tmp_path), nearest_targets_s={"latency": number}),
        replace(sweep, points=[replace(sweep.points[0], trial=each) for each in (odd, empty)]),
    ):
        document, page, shown = publish(result)
        table = Path(document["csv"]).read_text() if "csv" in document else ""
        text = (page + shown + table).replace(str(tmp_path), "")
        assert not re.search(r"\b(nan|inf|infinity)(m?s)?\b", text, re.IGNORECASE)


def test_the_frontier_keeps_only_unbeaten_points():
    points = [Point(*each) for each in ((3, 9), (1, 4), (2, 4), (1, 5), (0.5, 0), (math.nan, 99), (4, 8))]
    assert frontier(points) == [Point(1, 5), Point(3, 9)]


def test_a_sweep_is_written_as_csv_json_and_a_report(tmp_path):
    result = sweep_result(tmp_path, slas=MIX)
    document, page, shown = publish(result)
    assert (document["best"]["rate_rps"], document["best"]["settings"]["preferred_batch_size"]) == (200, [16])
    closed = document["points"][-1]
    assert (closed["rate_rps"], closed["concurrency"], closed["throughput_rps"]) == (None, 8, 170)
    assert "2.00×" in page and "The best against the existing config" in headings(page)
    assert "8 callers" in shown and "200 requests/s within the SLA 'mixed'" in shown

    assert publish_sweep(result, Pricing(), tmp_path / "own.csv")["csv"] == str(tmp_path / "own.csv")
    rows = rows_of(tmp_path / "own.csv")
    assert rows == rows_of(document["csv"]) and len(rows) == 14
    wanted = {
        "schema": "1",
        "preferred_batch_size": "[16]",
        "rate_rps": "",
        "concurrency": "8",
        "passed": "true",
    }
    assert wanted.items() <= rows[-1].items()
    assert float(rows[-1]["latency_p99_ms"]) == closed["latencies_ms"]["latency_p99"]
    assert float(rows[-1]["attainment_chat"]) == 599 / 600
    with pytest.raises(HeadwayError, match="the same table is in"):
        publish_sweep(result, Pricing(), tmp_path)


def test_a_sweep_with_no_best_rate_says_why(tmp_path):
    result = sweep_result(tmp_path)
    for points, words in ((result.points[-2:], "served up to 170"), (result.points[1:4], "at every rate")):
        document, page, _ = publish(replace(result, points=points))
        assert words in page and (document["best"], document["cost"]) == (None, None)


def test_no_cell_is_a_formula(tmp_path):
    result = sweep_result(tmp_path)
    settings = {"=key": "@SUM(A1)", "a": " +1", "b": '-2,"x"\ny', "c": "x;=1", "d": -3, "model": "m"}
    point = replace(result.points[0], settings=settings)
    result = replace(result, setup=replace(result.setup, model="=cmd|'/c calc'!A0"), points=[point])
    (row,) = rows_of(publish_sweep(result, Pricing())["csv"])
    assert [row[key] for key in ("model", "'=key", "a", "b", "c", "d", "setting_model")] == [
        *("'=cmd|'/c calc'!A0", "'@SUM(A1)", "' +1", '\'-2,"x"\ny', "x;'=1", "-3", "m")
    ]


@pytest.mark.parametrize("make", [tune_result, sweep_result])
def test_hostile_text_stays_text(tmp_path, make):
    hosted = PriceList(dated="<img src=x>", models={"<img src=x>": {"input": 1, "output": 1}})
    document, page, shown = publish(hostile(make(tmp_path, slas=MIX)), Pricing(hosted=hosted))
    assert document["model"] == HOSTILE
    assert "<img" not in page and "<a " not in page and "&lt;img src=x onerror" in page
    # Nor may Plotly find a tag, once the browser has read a chart's JSON.
    assert set(re.findall(r"\\u003c(\w+|/)", page)) == {"br"}
    assert "[/b]" in shown and "\x1b" not in shown


def test_a_browser_draws_every_chart_offline_and_runs_no_name(tmp_path, page):
    reports = [
        publish(hostile(make(tmp_path / make.__name__, slas=MIX)))[0]["report"]
        for make in (tune_result, sweep_result)
    ]
    complaints, requests = [], []
    page.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))
    for report, charts in zip(reports, (7, 5), strict=True):
        page.set_viewport_size({"width": 1280, "height": 800})
        page.goto(Path(report).as_uri())
        assert page.locator(".plot:has(.trace .point)").count() == page.locator(".plot").count() == charts
        assert HOSTILE[:-2] in page.inner_text("h1")
        page.locator(".plot").first.locator(".point").last.hover(force=True)
        assert "</script><img" in page.locator(".hovertext").text_content()
        assert page.locator("img, a").count() == 0 and page.evaluate("window.hit") is None
    assert not complaints
    assert set(requests) == {Path(each).as_uri() for each in reports}


@pytest.mark.parametrize("make", [tune_result, sweep_result])
@pytest.mark.parametrize("spoil", [lambda result: result, hostile], ids=["plain", "hostile"])
def test_every_cell_is_in_view_on_a_phone_and_says_its_column(tmp_path, page, make, spoil):
    document, _, _ = publish(spoil(make(tmp_path, streaming=True, slas=MIX)))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(Path(document["report"]).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.locator("table").count() >= 5
    overflowing = "all => all.filter(each => each.scrollWidth > each.clientWidth).map(each => each.innerText)"
    assert page.locator(".table, td, dd").evaluate_all(overflowing) == []
    unlabelled = """cells => cells.filter(cell => {
        const column = cell.closest("table").rows[0].cells[cell.cellIndex].textContent;
        return cell.dataset.label !== column || getComputedStyle(cell, "::before").content === "none";
    }).length"""
    assert page.locator("td").evaluate_all(unlabelled) == 0
