"""A Python-based `tensorrt` backend, for servers that lack Triton's native one."""

from typing import Any

from control_plane.engine.onnx_backend import OnnxModel
from control_plane.engine.runtimes.tensorrt_session import PlanSession
from control_plane.engine.triton_models.backend import LoadedModel
from control_plane.errors import BadInput
from control_plane.model_contract.manifest import PLAN_FILE


class PlanModel(OnnxModel):
    """A config is completed from the ONNX graph that lies beside the plan."""

    def open(self, model: LoadedModel) -> Any:
        if model.gpu is None:
            raise BadInput("a TensorRT plan needs an instance_group of KIND_GPU")
        return PlanSession(
            model.folder / (model.config.get("default_model_filename") or PLAN_FILE), model.gpu
        )
