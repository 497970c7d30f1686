"""An engine's tag is still at the end of the message when Triton hands it to a caller."""

import pytest
from tritonclient.utils import InferenceServerException

from control_plane.model_contract.error_tags import ErrorTag, split_tag
from control_plane.triton.server.process import TritonServer
from tests.support.clients import generate, text_tensor
from tests.support.models import add_python_model

TENSORS = """
max_batch_size: 1
input [{ name: "text" data_type: TYPE_STRING dims: [1] }]
output [{ name: "embedding" data_type: TYPE_FP32 dims: [-1] }]
"""
ENSEMBLE = """
platform: "ensemble"
ensemble_scheduling { step [{
  model_name: "embed" model_version: -1
  input_map { key: "text" value: "text" } output_map { key: "embedding" value: "embedding" }
}] }
"""
CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="embed", inputs=requests[0].inputs(), requested_output_names=["embedding"]
        )
        return [pb_utils.InferenceResponse(error=call.exec().error())]
"""


def test_a_tag_survives_a_stream_an_ensemble_and_a_calling_model(own_repository):
    add_python_model(own_repository.root, "caller", CALLER, config='backend: "python"' + TENSORS)
    add_python_model(own_repository.root, "chain", "", config=TENSORS + ENSEMBLE)
    with TritonServer(own_repository.root) as server:
        server.load("chat")
        messages = [generate(server.grpc_address, "bus " * 5000).error]
        server.load("embed_encoder")
        for model in ("embed", "chain", "caller"):
            server.load(model)
            with pytest.raises(InferenceServerException) as refusal:
                server.client.infer(model, [text_tensor(["bus " * 300])], request_id="mine")
            messages.append(refusal.value.message())
    assert [split_tag(message)[1] for message in messages] == [ErrorTag.TOO_LONG] * 4
