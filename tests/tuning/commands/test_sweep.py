"""`headway sweep`, and what tune and sweep do to a server that is not theirs."""

import csv
import json
import signal
from pathlib import Path

import pytest

from control_plane.triton.configs import parameter
from control_plane.triton.server.process import TritonServer
from tests.support.clients import eventually
from tests.support.commands import assert_refused, headway, read_until, start
from tests.support.foreign import FIXED_COST, TENSORS, add_fixed_cost
from tests.support.models import add_python_model

STREAMER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            sender, x = request.get_response_sender(), request.inputs()[0].as_numpy()
            for _ in range(3):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
# Under a preferred batch size of 4, it answers nothing while the file `gate` exists beside it.
GATED = f"""{FIXED_COST.format(check="self.wait_at_gate()")}
    def initialize(self, arguments):
        import json, pathlib
        self.sizes = json.loads(arguments["model_config"])["dynamic_batching"]["preferred_batch_size"]
        self.gate = pathlib.Path(arguments["model_repository"]).with_name("gate")

    def wait_at_gate(self):
        while self.sizes == [4] and self.gate.exists():
            self.gate.with_name("waiting").touch()
            time.sleep(0.01)
"""
# Long enough for any machine to fill a batch.
WAITS = ("--set", "max_queue_delay_microseconds=500000")
SWEEP = ("sweep", "--sla", "patient.yaml", "--duration", "0.5s", "--json")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    root = tmp_path_factory.mktemp("theirs")
    add_fixed_cost(root, "theirs", rows=8, more="dynamic_batching {}")
    (root / "theirs/1/model.py").write_text(GATED)
    add_fixed_cost(root, "stateful", more="sequence_batching {}")
    add_fixed_cost(root, "picky", check="error = 'x must be a bit' if set(x.flat) - {0, 1} else None")
    decoupled = f'backend: "python"\nmodel_transaction_policy {{ decoupled: true }}\n{TENSORS}'
    add_python_model(root, "streamer", STREAMER, config=decoupled)
    with TritonServer(root) as server:
        server.load("theirs")
        # An override, which loading from disk would not bring back.
        config = server.config("theirs")
        config.dynamic_batching.max_queue_delay_microseconds = 123
        server.load("theirs", config)
        server.root = root
        yield server


def swept(folder, *arguments):
    result = headway(*SWEEP, *arguments, cwd=folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"progress": result.stderr}


def test_an_interrupted_sweep_restores_the_server_and_resumes(running, root):
    original = running.config("theirs")
    grid = ["--triton", running.grpc_address, "--model", "theirs", "--rate", 20, "--concurrency", 8]
    grid += ["--set", "preferred_batch_size=1,4", *WAITS]
    (gate := running.root / "gate").touch()
    process = start(*SWEEP, *grid, cwd=root.parent)
    eventually(gate.with_name("waiting").exists)
    assert running.config("theirs").dynamic_batching.preferred_batch_size == [4]
    process.send_signal(signal.SIGINT)
    gate.unlink()
    assert process.wait() == 1 and running.config("theirs") == original

    sweep = swept(root.parent, *grid)
    assert "2 points were done" in sweep["progress"] and running.config("theirs") == original
    points = [
        (p["settings"]["preferred_batch_size"], p["rate_rps"], p["concurrency"]) for p in sweep["points"]
    ]
    assert points == [([1], 20, None), ([1], None, 8), ([4], 20, None), ([4], None, 8)]
    small, large = (max(map(int, point["batch_sizes"])) for point in sweep["points"][1::2])
    assert small <= 2 < large
    assert sweep["points"][0]["requests"] == 10
    table = Path(sweep["csv"])
    assert table.is_relative_to(root.parent / "headway-results/theirs")
    assert len(list(csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines()))) == 4


def test_an_interrupted_tune_restores_the_server_and_resumes(running, root):
    original = running.config("theirs")
    command = ["--sla", "patient.yaml", "--triton", running.grpc_address, "--model", "theirs"]
    command += ["--budget=2 trials of 2s", "--json"]
    process = start("tune", *command, cwd=root.parent)
    read_until(process, "simulations predict")
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 1 and running.config("theirs") == original

    result = headway("tune", *command, cwd=root.parent)
    assert result.returncode == 0, result.stderr
    assert "resumed an unfinished tune" in result.stderr and "profiling" not in result.stderr
    assert running.config("theirs") == original and not parameter(original, "max_in_flight")
    assert Path(json.loads(result.stdout)["models"][0]["config"]).exists()


@pytest.mark.parametrize(
    ("model", "key", "words"),
    [
        ("stateful", "latency_p50", ""),
        ("streamer", "tpot_p50", ""),
        ("picky", "latency_p50", "zeros and ones"),
    ],
)
def test_any_kind_of_model_is_loaded_measured_and_unloaded_again(running, root, model, key, words):
    sweep = swept(root.parent, "--triton", running.grpc_address, "--model", model, "--rate", 10, "--bare")
    (point,) = sweep["points"]
    assert point["attainment"] == 1 and key in point["latencies_ms"] and words in " ".join(sweep["notes"])
    assert not running.models()[model]


def test_a_server_that_cannot_be_given_a_config_is_told_so(root):
    class Fixed(TritonServer):
        def _flags(self, scratch):
            return [flag for flag in super()._flags(scratch) if "control-mode" not in flag]

    add_fixed_cost(root, "theirs")
    with Fixed(root) as server:
        result = headway("tune", "--sla", "patient.yaml", "--triton", server.grpc_address, cwd=root.parent)
    assert_refused(result, 2, "--model-control-mode=explicit")


@pytest.mark.parametrize("model", ["rerank", "transcribe", "resnet"])
def test_the_other_exported_models_take_generated_load(media_repository, root, model):
    (root.parent / "short.yaml").write_text("prompt_tokens: 12\noutput_tokens: 3\naudio_length: 1s\n")
    options = ["--repository", media_repository.root, "--output", "out", "--workload", "short.yaml", "--bare"]
    options += WAITS
    (point,) = swept(root.parent, *options, "--model", model, "--concurrency", 6)["points"]
    assert point["attainment"] == 1 and max(map(int, point["batch_sizes"])) > 1
