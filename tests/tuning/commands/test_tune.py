"""`headway tune` on tiny models. Targets are loose or absurd, so that no outcome depends on speed."""

import json
import re
from pathlib import Path

import pytest

from control_plane.triton.configs import parameter, read_config
from control_plane.triton.repository import PROFILE_PATH
from control_plane.triton.server.process import TritonServer
from control_plane.tuning.storage.profiles import read_performance
from tests.support.commands import assert_refused, headway

LOOSE = "\ufeffname: loose\r\nattainment: 90%\r\nttft: 20s\r\nlatency: 20s\r\nmax_batch_delay: 2ms\r\n"
TUNE = ("tune", "--budget=3 trials of 2s", "--json")


def test_both_models_are_tuned_proven_and_selected_by_triton(own_repository, tmp_path):
    (tmp_path / "sla.yaml").write_text(LOOSE)
    own_configs = {path: path.read_bytes() for path in own_repository.root.glob("*/config.pbtxt")}
    result = headway(*TUNE, "--sla", "sla.yaml", "--seed", 1, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    chat, embed = document["models"]
    assert (document["schema"], chat["model"], embed["model"]) == (1, "chat", "embed")
    for model in (chat, embed):
        assert 0 < len(model["trials"]) <= 3
        assert model["feasible"] and model["attainment"] >= 0.9
        assert model["goodput_rps"] in [trial["rate_rps"] for trial in model["trials"] if trial["passed"]]
        assert model["small_sample"] == (model["requests"] < 30)
        assert model["goodput_interval_rps"][0] <= model["goodput_rps"] <= model["goodput_interval_rps"][1]
        assert model["config"] == str(own_repository.tuned_path(model["model"], "loose"))
        assert model["evidence"] in Path(model["report"]).read_text()
        assert parameter(read_config(Path(model["config"])), "tuned_format") == "1"
    for words in ("settings", "evidence", "changed", "without batching", "a machine to itself", "deploy"):
        assert words in result.stderr
    assert embed["settings"]["max_queue_delay_microseconds"] <= 2000
    assert own_configs == {path: path.read_bytes() for path in own_configs}

    with TritonServer(own_repository.root, config_name="loose") as server:
        for model in (models := ("chat", "embed_encoder", "embed")):
            server.load(model)
        served = {model: server.config(model) for model in models}
    assert parameter(served["chat"], "step_token_budget") == str(chat["settings"]["step_token_budget"])
    preferred = list(served["embed"].dynamic_batching.preferred_batch_size) or [64]
    assert preferred == embed["settings"]["preferred_batch_size"]
    assert served["embed_encoder"].instance_group[0].count == embed["settings"]["instance_count"]


def test_an_llm_is_tuned_from_outside_by_the_names_that_vllm_uses(own_repository, tmp_path):
    (tmp_path / "sla.yaml").write_text(LOOSE)
    result = headway(*TUNE, "--sla=sla.yaml", "--model=chat", "--black-box", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (chat,) = json.loads(result.stdout)["models"]
    assert chat["goodput_rps"] in [trial["rate_rps"] for trial in chat["trials"] if trial["passed"]]
    tuned = read_config(Path(chat["config"]))
    assert parameter(tuned, "max_running_requests") == str(chat["settings"]["max_num_seqs"])
    assert parameter(tuned, "step_token_budget") == str(chat["settings"]["max_num_batched_tokens"])
    assert read_performance(own_repository.root / "chat" / PROFILE_PATH).step_cost.tokens.at(1.0) > 0


def test_an_impossible_sla_exits_3_with_the_nearest_target_and_no_config(own_repository, tmp_path):
    (tmp_path / "instant.yaml").write_text("ttft: 1us\ntpot: 30s\n")
    result = headway(*TUNE, "--sla", "instant.yaml", cwd=tmp_path)
    assert_refused(result, 3, "no config was written")
    assert re.search(r"nearest target that can be met is ttft [\d.]+m?s, tpot 30s", result.stderr)
    (model,) = json.loads(result.stdout)["models"]
    assert (model["feasible"], model["config"], model["goodput_rps"]) == (False, None, 0)
    assert model["nearest_targets_ms"]["ttft"] > 0.001
    assert not list(own_repository.root.glob("*/configs"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sla", "bare.yaml"], ["bare.yaml", "ttft", "500ms"]),
        (["--sla", "missing.yaml"], ["missing.yaml", "cannot be read"]),
        (["--sla", "chat", "--budget", "90"], ["--budget", "needs a unit"]),
        (["--sla", "chat", "--budget", "0 trials"], ["--budget", "from 1 to 1,000 trials"]),
        (["--sla", "chat", "--model", "embd"], ["did you mean 'embed'"]),
        (["--sla", "chat", "--config-name", "../x"], ["--config-name"]),
        (["--sla", "once.yaml", "--model", "chat"], ["no target for 'chat'", "ttft"]),
        (["--sla", "chat", "--model", "embed", "--workload", "long.yaml"], ["900 tokens", "takes 256"]),
        (["--sla", "chat:30", "--sla", "documents"], ["give every SLA a share"]),
        (["--sla", "chat", "--rate-scale", "2"], ["--workload"]),
        (["--sla", "chat", "--triton", "nowhere"], ["--triton", "localhost:8001"]),
        ([], ["--sla"]),
    ],
)
def test_bad_input_exits_2(own_repository, tmp_path, arguments, words):
    for name, text in {"bare": "ttft: 500", "once": "latency: 1s", "long": "prompt_tokens: 900"}.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    assert_refused(headway("tune", *arguments, cwd=tmp_path), 2, *words)
