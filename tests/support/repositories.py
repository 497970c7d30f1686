"""Models that call others, ensembles of any depth, and models that keep sequences."""

from tests.support.models import add_python_model

CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.call(request) for request in requests]

    def call(self, request):
        answer = pb_utils.InferenceRequest(
            model_name={callee}, requested_output_names=["y"], inputs=request.inputs()
        ).exec()
        if answer.has_error():
            return pb_utils.InferenceResponse([], answer.error())
        return pb_utils.InferenceResponse(answer.output_tensors())
"""
DOUBLER = """
import time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.01)
        given = [pb_utils.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", 2 * x)]) for x in given]
"""
COUNTER = """
import time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    '''Takes only sequences that count up from 1. It holds a step of 0 until that is cancelled.'''
    counts = {}

    def execute(self, requests):
        return [self.step(request) for request in requests]

    def step(self, request):
        x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
        key, flags = request.correlation_id(), request.flags()
        while not x.item() and not flags & 2 and not request.is_cancelled():
            time.sleep(0.005)
        self.counts[key] = due = 1 if flags & 1 else self.counts.get(key, -9) + 1
        error = None if x.item() == due else pb_utils.TritonError(f"got step {x.item()}, not {due}")
        return pb_utils.InferenceResponse([pb_utils.Tensor("y", x)], error)
"""
COUNTDOWN = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    '''Has itself scheduled again until it has answered x times.'''
    left = {}

    def execute(self, requests):
        for request in requests:
            x, key = pb_utils.get_input_tensor_by_name(request, "x").as_numpy(), request.correlation_id()
            self.left[key] = self.left.get(key, x.item()) - 1
            flags = 0 if self.left[key] else pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            if self.left[key]:
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            request.get_response_sender().send(pb_utils.InferenceResponse([pb_utils.Tensor("y", x)]), flags)
"""
RAGGED = "allow_ragged_batch: true"
# One slot, which a sequence that is never ended would keep for an hour.
SEQUENCES = "sequence_batching { max_sequence_idle_microseconds: 3600000000 %s }"


def tensors(flag=""):
    return (
        f'max_batch_size: 1\ninput {{ name: "x" data_type: TYPE_INT32 dims: [-1] {flag} }}\n'
        'output { name: "y" data_type: TYPE_INT32 dims: [-1] }\n'
    )


def add_model(root, name, code=DOUBLER, more="", flag=""):
    add_python_model(root, name, code, config=f'backend: "python"\n{tensors(flag)}{more}')


def add_caller(root, name, callee, more=""):
    """`callee` is a Python expression."""
    add_model(root, name, CALLER.format(callee=callee), more)


def add_chain(root, name, *members, flag=""):
    """An ensemble in which each member is given the answer of the one before."""
    names = ["x", *(f"after_{index}" for index in range(len(members) - 1)), "y"]
    steps = "".join(
        f'step {{ model_name: "{member}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
        f'output_map {{ key: "y" value: "{target}" }} }}\n'
        for member, source, target in zip(members, names, names[1:], strict=False)
    )
    (root / name / "1").mkdir(parents=True)
    config = f'platform: "ensemble"\n{tensors(flag)}ensemble_scheduling {{\n{steps}}}\n'
    (root / name / "config.pbtxt").write_text(config)
