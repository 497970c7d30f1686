"""The probe of whether rows are independent, on the real server, and the configs that record it."""

import math
import shutil

import pytest

from control_plane.load.tensor_maker import TensorMaker
from control_plane.spec.workload import Workload
from control_plane.triton.configs import copy_of, parse_config
from control_plane.triton.provenance import without_provenance
from control_plane.triton.server.process import TritonServer
from control_plane.tuning.kinds.batcher.independence import prove_independent
from control_plane.tuning.kinds.batcher.merging import Merging, may_merge, write_merging
from control_plane.tuning.parts import Parts
from tests.support.models import add_python_model

# One model for all the cases, since each takes a second to load. The case comes in a file.
CODE = """
import pathlib
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = request.inputs()[0].as_numpy()
        words = np.array([[b"w" * int(20 * row[0]), repr(row[1]).encode()] for row in x], object)
        own = {"np": np, "x": x, "y": 2 * x, "n": (1e6 * x[:, :1]).astype(np.int64), "s": words, "error": ""}
        exec(pathlib.Path(__file__).with_name("case.txt").read_text(), own)
        if own["error"]:
            return pb_utils.InferenceResponse([], pb_utils.TritonError(own["error"]))
        outputs = [pb_utils.Tensor(name, np.ascontiguousarray(own[name])) for name in "yns"]
        return pb_utils.InferenceResponse(outputs)
"""
CONFIG = """
backend: "python"
max_batch_size: 64
version_policy { all {} }
input [{ name: "x" data_type: TYPE_FP32 dims: [4] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [-1] }]
output [{ name: "n" data_type: TYPE_INT64 dims: [1] }]
output [{ name: "s" data_type: TYPE_STRING dims: [2] }]
instance_group [{ count: 1 kind: KIND_CPU }]
dynamic_batching {}
"""


@pytest.fixture(scope="module")
def prove(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    add_python_model(root, "m", CODE, config=CONFIG)
    shutil.copytree(root / "m/1", root / "m/2")
    with TritonServer(root) as server:
        server.load("m")

        def prove(*cases, limit=64):
            for version, case in enumerate(cases, 1):
                (root / f"m/{version}/case.txt").write_text(case)
            maker, versions = TensorMaker("m", server.config("m"), Workload()), ["1", "2"][: len(cases)]
            return prove_independent(server.grpc_address, maker, 1, versions, limit, math.inf)

        yield prove
        server.stop(at_once=True)


@pytest.mark.parametrize("case", ["pass", "y *= 1 + 1e-5 * (len(x) > 1)", "y[:, 0] = np.nan"])
@pytest.mark.parametrize("limit", [2, 5, 64])
def test_independent_rows_are_shown_up_to_the_limit(prove, case, limit):
    proof = prove(case, limit=limit)
    assert (proof.rows, proof.refusal) == (limit, "")


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("y += 0.02 * (x.mean(axis=0) - x)", "'y' depends on the other rows"),
        ("y = y[::-1]", "'y' depends on the other rows"),
        ("y = y[:1].repeat(len(x), 0)", "'y' depends on the other rows"),
        ("y, n, s = y[:1], n[:1], s[:1]", "has the shape [1, "),
        ("n[1:] += 1", "'n' depends on the other rows"),
        ("s[-1] = s[0]", "'s' depends on the other rows"),
        ("y[40:] = 0", "'y' depends on the other rows"),
        ("y = np.pad(y, [(0, 0), (0, len(x))])", "'y' depends on the other rows"),
        ("y += np.random.random(y.shape).astype(np.float32)", "'y' is not repeatable"),
        ("n[:] = 7", "'n' was the same for 16 different rows"),
        ("error = 'one at a time' * (len(x) > 1)", "2 rows failed: one at a time"),
    ],
)
def test_rows_that_meet_or_show_nothing_are_not_merged(prove, case, words):
    proof = prove(case)
    assert proof.rows == 0 and words in proof.refusal


def test_a_refusal_of_many_rows_leaves_fewer_safe(prove):
    proof = prove("error = 'too many' * (len(x) > 20)", "pass")
    assert proof.rows == 8 and "32 rows failed: too many" in proof.refusal


def test_every_version_must_pass(prove):
    assert prove("pass", "pass").rows == 64
    proof = prove("pass", "y = y[::-1]")
    assert proof.rows == 0 and proof.refusal.startswith("in version 2")


def parts_of(text=CONFIG):
    configs = {"m": parse_config(text, "test")}
    return Parts(configs, configs)


def test_a_config_records_the_finding_only_within_its_batch_size_and_with_a_batcher():
    parts = parts_of()
    configs = {"m": copy_of(parts.written["m"])}
    write_merging(configs, parts, Merging(128, ("1", "2")), batches=True)
    # It is a setting, so it is in force wherever the tuned config is.
    assert Merging.recorded_in(without_provenance(configs["m"])) == Merging(64, ("1", "2"))
    write_merging(configs, parts, Merging(128, ("1", "2")), batches=False)
    assert configs == parts.written and Merging.recorded_in(configs["m"]) is None


@pytest.mark.parametrize(
    "more",
    [
        "response_cache { enable: true }",
        "model_transaction_policy { decoupled: true }",
        'input { name: "r" allow_ragged_batch: true }',
        'input { name: "r" is_shape_tensor: true }',
        'batch_input { target_name: "r" }',
    ],
)
def test_what_the_gateway_never_merges_is_not_probed(more):
    assert may_merge(parts_of()) and not may_merge(parts_of(CONFIG + more))
