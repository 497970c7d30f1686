"""`headway tune` on repositories that Headway did not make."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from control_plane.triton.configs import copy_of, parameter, read_config
from control_plane.triton.server.process import TritonServer
from tests.support.commands import assert_refused, headway, read_until, start
from tests.support.foreign import TENSORS, add_ensemble, add_fixed_cost, add_onnx
from tests.support.models import BROKEN, add_python_model

TYPES = [
    "BOOL",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "FP16",
    "FP64",
    "STRING",
]
UNTUNED = """
version_policy { all {} }
parameters { key: "motto" value { string_value: "a \\"quoted\\"\\nline" } }
metric_tags { key: "team" value: "search" }
input [{ name: "hint" data_type: TYPE_FP32 dims: [1] optional: true }]
""" + "".join(f'input [{{ name: "{each}" data_type: TYPE_{each} dims: [-1] }}]\n' for each in TYPES)


def tune(root, *arguments, trials=2, sla="patient.yaml"):
    return headway(
        "tune", "--sla", sla, *arguments, f"--budget={trials} trials of 2s", "--json", cwd=root.parent
    )


def tuned(root, *arguments, **options):
    result = tune(root, *arguments, **options)
    assert result.returncode == 0, result.stderr
    (model,) = json.loads(result.stdout)["models"]
    assert model["feasible"]
    return model | {"said": " ".join(model["notes"])}


def test_a_mix_from_a_trace_raises_the_batch_size_as_far_as_proven_and_keeps_the_rest(root):
    add_fixed_cost(root, "mine", check="error = 'too many rows' if len(x) > 8 else None", more=UNTUNED)
    shutil.copytree(root / "mine/1", root / "mine/2")
    times = "".join(f"{n // 3 + n % 3 / 100}\n" for n in range(3000))
    (root.parent / "log.csv").write_text(f"arrived_at\n{times}")
    (root.parent / "later.yaml").write_text("priority: 2\nattainment: 80%\nlatency: 40s\n")
    options = ["--sla", "later.yaml:70", "--workload", "log.csv", "--price-per-hour", 2]
    model = tuned(root, *options, sla="patient.yaml:30", trials=4)
    assert model["config"] == str(root / "mine/configs/mixed.pbtxt")
    assert [each["name"] for each in model["classes"]] == ["patient", "later"]
    assert "took 8 rows and no more" in model["said"] and "of its versions, 2 was measured" in model["said"]

    config, original = read_config(Path(model["config"])), read_config(root / "mine/config.pbtxt")
    assert 2 < config.max_batch_size <= 8 and config.HasField("dynamic_batching")
    rest = copy_of(config)
    rest.max_batch_size = 2
    for field in ("dynamic_batching", "instance_group"):
        rest.ClearField(field)
    for key in [key for key in rest.parameters if key.startswith("tuned_") or key == "max_in_flight"]:
        del rest.parameters[key]
    assert rest == original


def test_a_profile_is_reused_only_while_the_model_is_unchanged(root):
    add_fixed_cost(root, "single", rows=0)
    first = tuned(root)
    assert "cannot batch, since its max_batch_size is 0" in first["said"] and "reused" not in first["said"]
    assert not read_config(Path(first["config"])).HasField("dynamic_batching")
    assert "reused its stored profile" in tuned(root)["said"]
    code = root / "single/1/model.py"
    code.write_text(code.read_text().replace("error = None", "error = 'x must be sorted'"))
    result = tune(root)
    assert_refused(result, 1, "rejected the generated inputs", "x must be sorted", "--input-data")
    assert "reused its" not in result.stderr


def test_an_ensembles_members_are_tuned_and_one_may_have_no_config(root):
    add_onnx(root, "bare")
    add_fixed_cost(root, "slow")
    add_ensemble(root, "both", "bare", "slow")
    model = tuned(root, trials=4)
    assert model["model"] == "both" and max(model["settings"]["slow.preferred_batch_size"]) > 2
    with TritonServer(root, config_name="patient") as server:
        server.load("both")
        assert server.config("slow").max_batch_size == model["settings"]["slow.max_batch_size"]
        assert server.config("bare").max_batch_size == model["settings"]["bare.max_batch_size"] >= 4
        assert server.config("both").max_batch_size == 2


def test_a_fixed_dimension_is_told_and_its_batch_size_stays(root):
    add_onnx(root, "rigid", batch=1, config=f'platform: "onnxruntime_onnx"\nmax_batch_size: 1\n{TENSORS}')
    model = tuned(root)
    assert "cannot batch, since it refused two rows" in model["said"]
    assert read_config(Path(model["config"])).max_batch_size == 1


def test_a_crash_in_a_trial_leaves_the_results_so_far_and_no_config(root):
    # Only a trial's requests come so soon after the profile has been stored.
    crash = f"os.path.exists({str(root / 'frail/profiles')!r}) and self.served > 30 and os.abort()"
    add_fixed_cost(root, "frail", rows=0, check=crash)
    result = tune(root, trials=20)
    assert_refused(result, 1, "frail")
    (model,) = json.loads(result.stdout)["models"]
    assert not model["feasible"] and model["simulations"] and Path(model["report"]).exists()
    assert not (root / "frail/configs").exists()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (BROKEN, "the lookup table is missing"),
        (BROKEN.replace("raise RuntimeError", "__import__('time').sleep(999) or "), "did not load within 4s"),
    ],
    ids=["fails", "hangs"],
)
def test_a_model_that_does_not_load_is_named(root, code, words):
    add_python_model(root, "stuck", code)
    assert_refused(tune(root, "--load-timeout", "4s" if "sleep" in code else "2m"), 1, "'stuck'", words)


def test_models_that_share_a_machine_are_measured_under_their_joint_load(root):
    for name in ("one", "other"):
        add_fixed_cost(root, name, rows=0, more="instance_group [{ count: 1 kind: KIND_CPU }]")
    result = tune(root, "--model=one", "--model=other", "--together", trials=4)
    assert result.returncode == 0, result.stderr
    one, other = json.loads(result.stdout)["models"]
    assert (one["together_with"], other["together_with"]) == (["other"], ["one"])
    assert parameter(read_config(Path(one["config"])), "tuned_together_with") == "other"
    assert "one and other: trying" in result.stderr and "a machine to itself" not in result.stderr
    assert_refused(tune(root, "--model=one", "--together"), 2, "--together needs several models")


def test_a_second_tune_of_a_model_is_refused_and_fresh_gets_past_a_damaged_config(root):
    add_fixed_cost(root, "single", rows=0)
    (root / "single/configs").mkdir()
    (root / "single/configs/patient.pbtxt").write_text("max_batch_size: {")
    assert_refused(tune(root), 2, "patient.pbtxt", "--fresh")
    with start("tune", "--sla=patient.yaml", "--fresh", cwd=root.parent) as first:
        read_until(first, "profiling")
        first.send_signal(signal.SIGSTOP)
        second = tune(root, "--fresh")
        first.send_signal(signal.SIGCONT)
        first.terminate()
    assert_refused(second, 1, "another tune of 'single' is running")
