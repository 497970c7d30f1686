"""Calls the plain ONNX model that stands behind a text or audio model."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from numpy.typing import NDArray

from control_plane.engine.backend import LoadedModel
from control_plane.model_contract.parameters import whole_number


class EncoderClient:
    def __init__(self, model: LoadedModel, default_rows: int) -> None:
        self._name = model.parameters["encoder"]
        self.max_rows = whole_number(model.parameters, "encoder_batch_size", default_rows, 1, 65536)
        # Every exported file lies with the encoder's weights, so that one export replaces them at once.
        self.folder = model.folder.parent.parent / self._name / model.folder.name

    def run(self, inputs: dict[str, NDArray[Any]], output: str) -> NDArray[np.float32]:
        response = pb_utils.InferenceRequest(
            model_name=self._name,
            inputs=[pb_utils.Tensor(name, values) for name, values in inputs.items()],
            requested_output_names=[output],
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise pb_utils.TritonModelException(response.error().message())
        return np.array(pb_utils.get_output_tensor_by_name(response, output).as_numpy())
