"""Small Python models for the real server, which are slow or fail on request."""

SLEEPER = """
import time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    served = 0

    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(request, "seconds").as_numpy() for request in requests]
        time.sleep(max(0.0, max(float(seconds.max()) for seconds in inputs)))
        responses = []
        for seconds in inputs:
            self.served += 1
            turn = pb_utils.Tensor("turn", np.full(seconds.shape, self.served, np.int64))
            error = pb_utils.TritonError("time runs forwards") if seconds.min() < 0 else None
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("slept", seconds), turn], error))
        return responses
"""
SLEEPER_CONFIG = """
backend: "python"
max_batch_size: {rows}
input [{{ name: "seconds" data_type: TYPE_FP32 dims: [-1] }}]
output [{{ name: "slept" data_type: TYPE_FP32 dims: [-1] }}]
output [{{ name: "turn" data_type: TYPE_INT64 dims: [-1] }}]
instance_group [{{ count: 1 kind: KIND_CPU }}]
{more}
"""
CONFIGURABLE = (
    SLEEPER
    + """
    def initialize(self, arguments):
        import json
        given = json.loads(arguments["model_config"]).get("parameters", {})
        time.sleep(float(given.get("delay", {}).get("string_value", 0)))
        if "waits_for" in given:
            import pathlib
            (gate := pathlib.Path(given["waits_for"]["string_value"])).with_suffix(".began").touch()
            while not gate.exists():
                time.sleep(0.01)
        if "fails" in given:
            self.served = None
        if "dies" in given:
            import os
            time.sleep = lambda _: os._exit(1)
"""
)
BROKEN = """
class TritonPythonModel:
    def initialize(self, arguments):
        raise RuntimeError("the lookup table is missing")

    def execute(self, requests):
        return []
"""


def add_python_model(root, name, code=SLEEPER, rows=1, more="", config=None):
    (root / name / "1").mkdir(parents=True)
    (root / name / "1/model.py").write_text(code)
    (root / name / "config.pbtxt").write_text(config or SLEEPER_CONFIG.format(rows=rows, more=more))


HOLDER = """
import pathlib, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    '''Holds each request until the file that it names exists, and leaves word of what became of it.'''
    served = 0

    def execute(self, requests):
        return [self.hold(request) for request in requests]

    def hold(self, request):
        path = pathlib.Path(pb_utils.get_input_tensor_by_name(request, "path").as_numpy()[0].decode())
        path.with_suffix(".began").touch()
        deadline = time.monotonic() + 600
        while not path.exists() and time.monotonic() < deadline:
            if request.is_cancelled():
                path.with_suffix(".cancelled").touch()
                break
            time.sleep(0.005)
        self.served += 1
        return pb_utils.InferenceResponse([pb_utils.Tensor("turn", np.array([self.served], np.int64))])
"""
HOLDER_CONFIG = """
backend: "python"
input [{ name: "path" data_type: TYPE_STRING dims: [1] }]
output [{ name: "turn" data_type: TYPE_INT64 dims: [1] }]
instance_group [{ count: 1 kind: KIND_CPU }]
"""
ECHO = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        outputs = [[pb_utils.Tensor(t.name() + "_out", t.as_numpy()) for t in r.inputs()] for r in requests]
        return [pb_utils.InferenceResponse(tensors) for tensors in outputs]
"""
ECHO_TYPES = ("BOOL", "UINT8", "INT32", "UINT64", "FP16", "FP32", "STRING")
ECHO_CONFIG = 'backend: "python"\nmax_batch_size: 8\n' + "".join(
    f'input [{{ name: "{name}" data_type: TYPE_{name} dims: [-1] optional: true }}]\n'
    f'output [{{ name: "{name}_out" data_type: TYPE_{name} dims: [-1] }}]\n'
    for name in ECHO_TYPES
)
VLLM_STAND_IN = """
import asyncio, json, pathlib, threading
import numpy as np
import triton_python_backend_utils as pb_utils
from utils.vllm_backend_utils import TritonSamplingParams

AsyncEngineArgs = dict

class VLLMClientError(Exception):
    pass

class Engine:
    '''Answers with what it was given. Like vLLM's, it fails only once it is iterated.'''
    errored = False

    def __init__(self, arguments):
        self.arguments = arguments

    async def generate(self, prompt, sampling, request_id, priority=0):
        self.errored = self.errored or prompt == "crash"
        if self.errored:
            raise RuntimeError("EngineCore encountered an issue")
        if prompt == "long":
            raise VLLMClientError("The prompt is longer than the maximum model length of 9.")
        if prompt == "odd":
            raise VLLMClientError("Token id 9 is out of vocabulary")
        if prompt == "bug":
            raise KeyError("a bug")
        yield {"sampling": sampling.given, "priority": priority, "engine": self.arguments}

class TritonPythonModel:
    '''As the real backend does, it answers an error itself, and then raises it where nobody listens.'''
    def initialize(self, arguments):
        self.vllm_engine_config = json.loads(pathlib.Path(pb_utils.get_model_dir(), "model.json").read_text())
        self._llm_engine = Engine(AsyncEngineArgs(**self.vllm_engine_config))
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def finalize(self):
        pass

    def execute(self, requests):
        for request in requests:
            asyncio.run_coroutine_threadsafe(self._infer(request), self._loop)

    async def _infer(self, request):
        sender, last = request.get_response_sender(), pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
        try:
            given = pb_utils.get_input_tensor_by_name(request, "sampling_parameters")
            written = given.as_numpy()[0] if given else request.parameters()
            sampling = TritonSamplingParams.from_dict(written, pb_utils.Logger)
            sampling.lora_name
            prompt = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy()[0].decode()
            async for seen in self._llm_engine.generate(prompt, sampling, "id"):
                text = pb_utils.Tensor("text_output", np.array([json.dumps(seen).encode()], object))
                sender.send(pb_utils.InferenceResponse([text]), last)
        except Exception as error:
            problem = pb_utils.TritonError(f"Error generating stream: {error}")
            sender.send(pb_utils.InferenceResponse([], problem), last)
            raise
"""
VLLM_UTILS_STAND_IN = """
import json, types

class TritonSamplingParams:
    @staticmethod
    def from_dict(written, logger):
        if (given := json.loads(written)).get("temperature", 0) < 0:
            logger.log_error("It got exception: temperature must be non-negative")
            return None
        return types.SimpleNamespace(given=given, lora_name=None)
"""
ROWWISE = """
import pathlib, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    '''A tag that is a path holds the model until that file exists.'''

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x, tag = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("x", "tag"))
        for path in (pathlib.Path(text.decode()) for text in tag.flat if text.startswith(b"/")):
            path.with_suffix(".began").touch()
            while not path.exists():
                time.sleep(0.005)
        if x.min() == -np.inf:
            raise ValueError("the whole batch fails")
        if x.min() < 0:
            problem = f"{tag[x.min(axis=1).argmin(), 0].decode()} is negative"
            return pb_utils.InferenceResponse([], pb_utils.TritonError(problem))
        outputs = {"y": x.cumsum(axis=1), "label": tag + b"!", "together": np.full((len(x), 1), len(x))}
        return pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in outputs.items()])
"""
ROWWISE_CONFIG = """
backend: "python"
max_batch_size: 16
dynamic_batching {}
input [{ name: "x" data_type: TYPE_FP32 dims: [-1] }, { name: "tag" data_type: TYPE_STRING dims: [1] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [-1] }, { name: "label" data_type: TYPE_STRING dims: [1] }]
output [{ name: "together" data_type: TYPE_INT64 dims: [1] }]
instance_group [{ count: 1 kind: KIND_CPU }]
"""
