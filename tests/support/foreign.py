"""Models that Headway did not make, to tune and sweep."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.models import add_python_model

PATIENT_SLA = "name: patient\nattainment: 90%\nlatency: 20s\nttft: 20s\nmax_batch_delay: 2ms\n"
FIXED_COST = """
import os, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    served = 0

    def execute(self, requests):
        time.sleep(0.04)
        responses = []
        for request in requests:
            self.served += 1
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            error = None
            {check}
            y = pb_utils.Tensor("y", x.astype(np.float32))
            responses.append(pb_utils.InferenceResponse([y], error and pb_utils.TritonError(error)))
        return responses
"""
TENSORS = """
input [{ name: "x" data_type: TYPE_FP32 dims: [4] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [4] }]
"""


def add_fixed_cost(root, name, rows=2, check="pass", more="", tensors=TENSORS):
    config = f'backend: "python"\nmax_batch_size: {rows}\n{tensors}{more}'
    add_python_model(root, name, FIXED_COST.format(check=check), config=config)


def add_onnx(root, name, batch="batch", config=None):
    x, y = (helper.make_tensor_value_info(each, TensorProto.FLOAT, [batch, 4]) for each in "xy")
    weights = numpy_helper.from_array(np.eye(4, dtype=np.float32), "w")
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], name, [x], [y], [weights])
    (root / name / "1").mkdir(parents=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, root / name / "1/model.onnx")
    if config is not None:
        (root / name / "config.pbtxt").write_text(config)


def add_ensemble(root, name, first, second):
    steps = [
        f'{{ model_name: "{model}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
        f'output_map {{ key: "y" value: "{target}" }} }}'
        for model, source, target in ((first, "x", "between"), (second, "between", "y"))
    ]
    (root / name / "1").mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(
        f'platform: "ensemble"\nmax_batch_size: 2\n{TENSORS}'
        f"ensemble_scheduling {{ step [{', '.join(steps)}] }}"
    )
