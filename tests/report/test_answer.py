"""A tune has one answer, and the report and the terminal give the same."""

import html
import json
import math
import re
import shlex
from dataclasses import replace

import pytest

from control_plane.errors import HeadwayError, Infeasible
from control_plane.report.documents import verify_document
from control_plane.report.findings import budget_option, deploy_commands, verify_failure
from control_plane.report.terminal import verify_summary
from control_plane.spec.units import parse_duration_s
from tests.support.foreign import add_fixed_cost
from tests.support.reports import printed, publish
from tests.support.results import infeasible_result, settings, tune_result, verify_result
from tests.support.usage import parse_command


def leads(result):
    """The top of the report, and the terminal's summary."""
    _, page, shown = publish(result)
    return html.unescape(page[page.index("<header") : page.index("</header>")]), shown


def with_comparison(result, name, **changes):
    return replace(
        result, comparisons=result.comparisons | {name: replace(result.comparisons[name], **changes)}
    )


def test_the_document_says_how_sure_it_is(tmp_path):
    document, _, _ = publish(replace(tune_result(tmp_path), last_tuned_rps=190.0, together_with=("chat",)))
    assert {
        "evidence": "proven",
        "goodput_interval_rps": [200, 214],
        "previous_rps": document["comparisons"]["previous"]["goodput_rps"],
        "previous_is_live": True,
        "limited_by": "model",
        "proof_budget_s": None,
        "last_tuned_rps": 190,
        "together_with": ["chat"],
    }.items() <= document.items()


@pytest.mark.parametrize(
    ("changes", "words", "absent"),
    [
        ({}, "90% interval 200 to 214", "imited by"),
        ({}, "proven: fresh arrivals", "--budget"),
        ({}, "preferred_batch_size [4] → [16]", "64 →"),
        ({}, "133 requests/s (estimated; live at 150 requests/s, 50.0% of 2,000 requests met", "ast tune"),
        ({}, "a machine to itself", "joint load"),
        ({"goodput_interval_rps": (200, math.inf)}, "90% interval 200 or more", "–"),
        ({"evidence": "estimated", "proof_budget_s": 610}, "a proof would take about --budget 11m", "proven"),
        ({"evidence": "estimated"}, "run live on 4,000 requests; no budget would prove it", "--budget"),
        ({"previous_is_live": False}, "133 requests/s (simulated only)", "live at"),
        (
            {"last_tuned_rps": 250},
            "250 requests/s, outside this interval; the goodput is now 0.80×",
            "inside",
        ),
        ({"last_tuned_rps": 199.96}, "200 requests/s, inside this interval", "outside"),
        ({"limited_by": "gateway"}, "the gateway, not the model", "driver"),
        ({"limited_by": "driver"}, "the load driver, not the model", "the gateway,"),
        ({"together_with": ("chat", "rerank")}, "shared with chat, rerank", "to itself"),
    ],
)
def test_both_lead_with_what_qualifies_the_goodput(tmp_path, changes, words, absent):
    for text in leads(replace(tune_result(tmp_path), **changes)):
        assert words in text and absent not in text.replace(str(tmp_path), "")


def test_a_config_that_nothing_beat_is_kept(tmp_path):
    for text in leads(with_comparison(tune_result(tmp_path), "previous", settings=settings(16))):
        assert "the config in force was kept" in text and "Gain" not in text and "133 " not in text


def test_an_sla_that_the_last_tune_met_is_said_to_be_lost(tmp_path):
    for text in leads(replace(infeasible_result(tmp_path), last_tuned_rps=190.0)):
        assert "190 requests/s, which no longer holds" in text


@pytest.mark.parametrize(("is_live", "tag"), [(True, "estimated"), (False, "simulated")])
def test_a_gain_is_no_surer_than_the_previous_goodput(tmp_path, is_live, tag):
    header, _ = leads(replace(tune_result(tmp_path), evidence="proven", previous_is_live=is_live))
    assert re.search(r'Gain\s*<span class="tag (\w+)', header)[1] == tag


def test_nothing_is_quoted_from_a_baseline_that_cannot_meet_the_sla(tmp_path):
    result = replace(tune_result(tmp_path), previous_rps=0.0)
    for name in ("previous", "no batching", "rule of thumb"):
        result = with_comparison(result, name, goodput_rps=0.0)
    document, page, shown = publish(result)
    assert document["cost"]["unbatched"] is None and "Gain" not in page
    assert set(re.findall(r"\d\.\d\d×", page + shown)) == {"1.00×"}
    assert "without batching it cannot meet the SLA" in page
    assert re.search("previous config +cannot meet the SLA", shown)
    assert re.search("without batching +cannot meet the SLA", shown)


def test_every_chart_has_the_goodput_and_no_rival(tmp_path):
    _, page, shown = publish(tune_result(tmp_path))
    latency, frontier, *_, bars = map(json.loads, re.findall('application/json">(.*)</script>', page))
    assert latency["data"][-1]["x"] == frontier["data"][-1]["y"] == bars["data"][0]["x"][:1] == [200]
    assert [(each["x0"], each["x1"]) for each in latency["layout"]["shapes"]] == [(200, 214)]
    assert "may cross the SLA at a higher rate" in page
    assert not re.search(r"237 requests|1,200|simulations", page + shown)
    assert page.partition("<h2>Live trials")[2].count('<tr class="good">') == 2


def test_a_simulated_rate_above_the_goodput_is_explained(tmp_path):
    result, why = replace(tune_result(tmp_path), candidates=[]), "not shown to beat the chosen one live"
    assert why not in publish(result)[1]
    assert why in publish(with_comparison(result, "rule of thumb", goodput_rps=203.0))[1]


@pytest.mark.parametrize("seconds", [12, 90, 91, 3600, 1e5])
def test_a_budget_is_one_that_the_option_takes(seconds):
    assert seconds <= parse_duration_s(budget_option(seconds).split()[1]) < 2 * seconds


def test_the_deploy_commands_survive_a_shell(tmp_path):
    root = tmp_path / "Bob's $(models); <b>"
    add_fixed_cost(root, "embed")
    result = replace(
        tune_result(tmp_path), config=root / "embed/configs/peak v1.2.pbtxt", together_with=("b",)
    )
    slas = ["my sla.yaml:30", "chat:70"]
    commands = [command for _, command in deploy_commands(result, slas)]
    serve, apply = (parse_command(*shlex.split(each)[1:]) for each in commands)
    assert (serve["sla"], serve["models"], apply["model"]) == (slas, ["embed", "b"], "embed")
    for each in (serve, apply):
        assert (each["repository"], each["config_name"]) == (root, "peak v1.2")
    _, page, shown = publish(result, slas=slas)
    assert list(map(html.unescape, re.findall("<code>([^<]*)</code>", page))) == commands
    assert all(each in shown for each in commands)


def test_a_folder_of_results_is_applied_and_not_served(tmp_path):
    ((_, command),) = deploy_commands(tune_result(tmp_path), ["chat"])
    assert shlex.split(command, comments=True)[:4] == ["headway", "apply", "--model", "embed"]


def test_a_verification_says_whether_the_rate_holds(tmp_path):
    held = verify_result(tmp_path)
    document = verify_document(held)
    assert (document["holds"], document["rate_rps"], document["evidence"]) == (True, 200, "proven")
    assert "embed: the SLA 'chat' holds at 200 requests/s" in printed(verify_summary(held))
    assert verify_failure(held) is None

    missed = replace(verify_result(tmp_path, 260.0), evidence="estimated", proof_budget_s=400)
    shown = printed(verify_summary(missed))
    assert "does not hold at 260 requests/s" in shown and "about --budget 7m would" in shown
    assert isinstance(verify_failure(missed), Infeasible)

    crashed = replace(missed, sample=None, error=HeadwayError("Triton stopped"))
    assert "no verdict" in printed(verify_summary(crashed)) and verify_failure(crashed) is crashed.error
    assert (verify_document(crashed)["error"], verify_document(crashed)["attainment"]) == (
        "Triton stopped",
        None,
    )
