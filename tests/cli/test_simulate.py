import json
from dataclasses import replace

import pytest

from control_plane.scheduling.steps.policies import POLICIES
from control_plane.tuning.storage.profiles import BUNDLED_PROFILES
from control_plane.tuning.storage.stored import Profile, Stored
from tests.support.commands import assert_refused, headway

FIELDS = {"policy", "goodput_rps", "attainment", "ttft_p50_ms", "ttft_p99_ms", "tpot_p99_ms"}


@pytest.fixture
def folder(tmp_path):
    rows = "".join(f"{n * 0.2 + n % 7 * 0.02},{100 + n * 397 % 2900},{5 + n * 31 % 60}\n" for n in range(200))
    (tmp_path / "trace.csv").write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n" + rows)
    performance = BUNDLED_PROFILES["a100-7b"]()
    for name, each in (
        ("mine", performance),
        ("broken", replace(performance, cost=replace(performance.cost, jitter=[0]))),
    ):
        path = tmp_path / "model_repository" / name / "profiles/profile.json"
        Stored(path, Profile, "another machine").write(Profile(each, "", []))
    return tmp_path


def simulate(folder, *arguments):
    result = headway("simulate", "--workload", "trace.csv", "--json", *arguments, cwd=folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_every_policy_is_compared_below_the_bound_and_the_estimate_is_labelled(folder):
    document, said = simulate(folder, "--profile", "a100-7b", "--sla", "chat")
    rows = {each["policy"]: each for each in document["policies"]}
    assert list(rows) == list(POLICIES) and document["estimate"] and "estimate" in said
    assert all(each.keys() >= FIELDS and each["goodput_rps"] <= each["bound_rps"] for each in rows.values())
    assert rows["static"]["goodput_rps"] < rows["sarathi"]["goodput_rps"] <= rows["headway"]["goodput_rps"]
    assert rows["headway"]["attainment"] >= 0.99


def test_a_stored_profile_at_a_given_rate_with_a_fixed_setting(folder):
    options = [
        "--sla",
        "chat:1",
        "--sla",
        "documents:1",
        "--policy",
        "Sarathi",
        "--set",
        "step_token_budget=512",
    ]
    (slow,), (fast,) = (
        simulate(folder, "--profile", profile, "--rate", rate, *options)[0]["policies"]
        for profile, rate in (("mine", 1), ("model_repository/mine/profiles/profile.json", 50))
    )
    assert slow["attainment"] == 1 > fast["attainment"] and slow["goodput_rps"] == fast["goodput_rps"]
    assert slow["settings"]["step_token_budget"] == 512


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--profile", "a100"], "a100-7b"),
        (["--profile", "trace.csv"], "is not a profile"),
        (["--profile", "broken"], "damaged"),
        (["--profile", "mine", "--policy", "sarati"], "did you mean 'sarathi'"),
        (["--profile", "mine", "--rate", "nan"], "a rate must be"),
        (["--profile", "mine", "--set", "budget=1"], "no setting"),
    ],
)
def test_bad_input_exits_2(folder, arguments, words):
    assert_refused(headway("simulate", "--sla", "chat", *arguments, cwd=folder), 2, words)
