"""The loop on a live engine, and the page that shows it, in a real browser."""

import base64
import io
import itertools
import json
import random
import signal
import zipfile
from dataclasses import replace

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from control_plane.load.schedule import LengthLimits
from control_plane.model_contract.hints import Adjustment
from control_plane.operations.dashboard.downloads import download
from control_plane.scheduling.steps.step import Request, Urgency
from control_plane.triton.configs import parameter, parse_config, set_parameters
from control_plane.triton.repository import PROFILE_PATH, Repository
from control_plane.tuning.kinds.llm.performance import LlmPerformance, StepSettings
from control_plane.tuning.simulation.costs import Curve, StepCost
from control_plane.tuning.storage.stored import Profile, Stored
from tests.support.clients import eventually
from tests.support.monitoring import MONITORING, metrics_named_in
from tests.support.programs import program

SEEDS = itertools.count()
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def replica(start_replica, root):
    """Its LLM was tuned for prompts of 4 tokens."""
    cost = StepCost(Curve((0.0, 512.0), (0.03, 0.3)), 0.001, 0.0, 0.0, [1.0])
    twin = LlmPerformance(
        LengthLimits(256, generates=True), StepSettings("headway", 4, 8), 10_000, 3, cost=cost
    )
    Stored(root / "chat" / PROFILE_PATH, Profile, "").write(Profile(twin, "", []))
    config = Repository(root).config("chat")
    # This policy fills each step to its budget. Headway's own also limits a step's time, as it learns it.
    set_parameters(config, policy="sarathi")
    set_parameters(
        config, step_token_budget=8, max_running_requests=4, tuned_prompt_tokens=4, tuned_output_tokens=2
    )
    with start_replica(["sleeper"]) as triton:
        triton.load("chat", config)
        yield triton


@pytest.fixture
def gateway(in_front_of, replica, tmp_path):
    """It has a class whose TTFT nothing can meet."""
    (hasty := tmp_path / "hasty.yaml").write_text("ttft: 0.01ms\ntpot: 10m")
    settings = {
        "admin_key": "admin",
        "tenants": {"acme": {"key": "acme"}},
        "slas": [str(hasty)],
        "cache": {},
        "redis": f"unix://{tmp_path}/no-redis",
    }
    with in_front_of([replica], settings, "--sla=chat") as started:
        yield started


def complete(gateway, sla, **more):
    # A prompt that came before would be in the prefix cache, and fill no step.
    prompt = random.Random(next(SEEDS)).choices(range(5, 95), k=100)
    body = {"model": "chat", "prompt": prompt, "max_tokens": 2, "stream": True, "ignore_eos": True} | more
    answer = gateway.request("/v1/completions", body, key="acme", sla=sla)
    assert answer.status == 200 and answer.body.strip().endswith(b"[DONE]"), answer.body


def send_until(gateway, sla, condition):
    def send_and_look():
        complete(gateway, sla)
        return condition()

    # The simulator yields to all other work, so a busy machine keeps it waiting.
    return eventually(send_and_look, timeout_s=600)


def changes(gateway, kind):
    """The latest comes first."""
    return [change for change in figures(gateway)["changes"] if change["kind"] == kind]


def figures(gateway):
    return gateway.request("/headway/dashboard", key="admin").json()


def edit(gateway, **changes):
    path, times = gateway.folder / "gateway.json", gateway.log.count("read again")
    gateway.write_settings(json.dumps(json.loads(path.read_text()) | changes))
    eventually(lambda: gateway.log.count("read again") > times)


def test_lasting_drift_brings_a_recommendation_which_is_applied_only_if_allowed(gateway, replica):
    edit(gateway, feedback={"replan_after": "1s"})
    change = send_until(gateway, "chat", lambda: changes(gateway, "replan"))[-1]
    assert change["outcome"] == "recommended"
    assert "prompts average 100 tokens, not 4" in change["reason"]
    assert "step_token_budget 8," not in change["summary"]
    assert parameter(replica.config("chat"), "step_token_budget") == "8"


def test_the_loop_turns_the_engines_budget_says_why_and_lets_go_when_switched_off(gateway):
    def budget():
        return gateway.metric("headway_llm_step_token_budget")

    change = send_until(gateway, "hasty", lambda: changes(gateway, "feedback"))[-1]
    send_until(gateway, "hasty", lambda: budget() > 8)
    assert change["summary"] == "step_token_budget from 8 to 16"
    assert "first tokens were late" in change["reason"]
    edit(gateway, feedback=False)
    send_until(gateway, "hasty", lambda: budget() == 8)
    eventually(lambda: changes(gateway, "feedback")[0]["reason"] == "the loop was turned off")


def test_an_engine_rests_only_while_all_its_work_yields():
    paced, bulk = Adjustment(yields_from=2, percent_of_time=25), Request(1, 1, Urgency(3))
    assert Adjustment.read(paced.parameters()) == paced
    assert paced.rest_s([bulk], 0.1) == pytest.approx(0.3)
    assert paced.rest_s([bulk, replace(bulk, urgency=Urgency(1))], 0.1) == 0


def test_only_the_admin_sees_figures_or_designs(gateway):
    for path, body in (("/", None), ("/headway/dashboard", None), ("/headway/design", {})):
        assert [gateway.request(path, body, key=key).status for key in (None, "acme")] == [401, 403]
    asked = {"model": "chat", "sla": {"ttft": "1s"}}
    for change, words in (
        ({"sla": {"ttft": 5}}, "unit"),
        ({"model": "sleeper"}, "no profile"),
        ({"workload": {"prompt_tokens": 900}}, "takes 256"),
    ):
        answer = gateway.request("/headway/design", asked | change, key="admin")
        assert answer.status == 400 and words in answer.json()["error"]


def test_the_page_shows_live_figures_and_designs_a_config_with_no_other_host(gateway, replica):
    gateway.write_settings(json.dumps({HOSTILE: 1}))
    for _ in range(4):
        complete(gateway, "documents", temperature=0)
    with sync_playwright() as playwright:
        page, seen, errors = (
            playwright.chromium.launch(executable_path=program("chromium")).new_page(),
            [],
            [],
        )
        page.on("request", lambda request: seen.append(request.url))
        page.on("pageerror", errors.append)
        expect.set_options(timeout=300_000)
        page.set_default_timeout(300_000)
        page.goto(home := f"http://{gateway.http_address}/")
        for key in ("wrong", "admin"):
            page.fill("#key", key)
            page.click("#login button")
        expect(page.locator("#classes")).to_contain_text("documents")
        expect(page.locator("#warnings")).to_contain_text(HOSTILE)
        expect(page.locator("#warnings")).to_contain_text("Redis is not reachable")
        expect(page.locator("#replicas")).to_contain_text(replica.grpc_address)
        expect(page.locator("#charts .scatterlayer path").first).to_be_attached()
        expect(tiles := page.locator("#design-tiles")).to_contain_text("Predicted goodput")
        before = tiles.inner_text()
        page.locator("#daily").press("End")
        expect(tiles).not_to_have_text(before, use_inner_text=True)
        with page.expect_download() as downloading:
            page.click("#downloads a")
        config = parse_config(downloading.value.path().read_text(), "the download")
        expect(page.locator("#design-settings")).to_contain_text(
            f"step_token_budget {parameter(config, 'step_token_budget')}"
        )
        expect(page.locator("#downloads")).to_contain_text("headway apply --model chat --file")
        page.locator("#first").press("Home")
        expect(page.locator("#design-error")).to_contain_text("No config is predicted")
        expect(page.locator("#in-force")).to_contain_text("Download chat-in-force.pbtxt")

        page.set_viewport_size({"width": 390, "height": 700})
        eventually(lambda: page.evaluate("document.documentElement.scrollWidth") <= 390)
        page.route("**/headway/design", lambda route: route.abort())
        page.locator("#first").press("End")
        expect(page.locator("#design-error")).to_contain_text("did not answer")
        gateway.process.send_signal(signal.SIGSTOP)
        expect(page.locator("#notice")).to_be_in_viewport()
        page.unroute("**/headway/design")
        gateway.process.send_signal(signal.SIGCONT)
        expect(tiles).to_contain_text("Predicted goodput")
        expect(page.locator("#notice")).to_be_hidden()

        page.select_option("#design-model", label="a100-7b (an estimate)")
        expect(page.locator("#downloads")).to_contain_text("a100-7b-designed.pbtxt")
        expect(page.locator("#sliders")).to_contain_text("$2.00", use_inner_text=True)
    assert not errors
    assert all(url.startswith((home, "blob:")) for url in seen)


def test_the_figures_count_errors_and_time_whole_answers(gateway):
    def chat_class():
        good = {"text_input": "a", "max_tokens": 2, "temperature": 1}
        for body in (good, good | {"max_tokens": 10**6}):
            gateway.request("/v2/models/chat/generate", body, key="acme")
        samples = figures(gateway)["samples"]
        own = samples[-1]["models"]["chat"]["classes"].get("chat") if samples else None
        return own and own["invalid"] and own["latency_p50_ms"] and own

    own = eventually(chat_class)
    assert own["requests"] > own["invalid"] and own["first_p50_ms"] is None
    assert (own["first_target_ms"], own["tpot_target_ms"]) == (500, 100)

    def strays():
        gateway.request("/v1/completions", b"{oops", key="acme")
        return figures(gateway)["samples"][-1]["no_model"]

    assert eventually(strays)["invalid"]


def test_a_design_of_two_models_is_one_download_that_apply_reads(root, tmp_path):
    configs = {name: (root / name / "config.pbtxt").read_text() for name in ("embed_encoder", "embed")}
    offered = download("embed", configs, "designed", is_predicted=True)
    zipfile.ZipFile(io.BytesIO(base64.b64decode(offered["base64"]))).extractall(tmp_path)
    assert offered["command"].endswith("--model embed --repository ./embed-designed --config-name designed")
    assert list(Repository(tmp_path / "embed-designed").tuned_configs("embed", "designed")) == list(configs)


def test_grafana_and_the_alerts_name_only_metrics_and_labels_that_are_exported(gateway):
    complete(gateway, "chat", temperature=0)
    gateway.request("/v2/models/sleeper/generate", {"seconds": 0.0}, key="acme")
    gateway.request("/v1/completions", {}, key="wrong")
    send_until(gateway, "hasty", lambda: gateway.metric("headway_changes_total"))
    exported = gateway.labels_by_metric()
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((MONITORING / "grafana-dashboard.json").read_text())["panels"]
    queries = [
        each["expr"] for each in (*rules, *(target for panel in panels for target in panel["targets"]))
    ]
    assert len(queries) > 15
    for query in queries:
        named, labels = metrics_named_in(query)
        assert named and named <= exported.keys(), query
        assert labels <= set().union(*(exported[name] for name in named)), query
