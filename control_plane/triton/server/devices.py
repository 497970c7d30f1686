"""Fits the config of one of Headway's own models to the devices that are present.

Only an instance group that names no kind is free to move. A tuned config names what it was measured on.
"""

from pathlib import Path

from tritonclient.grpc import model_config_pb2

from control_plane.gpus import gpus, has_cuda
from control_plane.model_contract.manifest import MANIFEST_FILE, Manifest
from control_plane.triton.configs import ModelConfig, copy_of, has_vllm_wrapper, use_vllm_wrapper
from control_plane.triton.plans import PlanRecord
from control_plane.triton.repository import Repository
from control_plane.triton.server.launch import own_binary

_Group = model_config_pb2.ModelInstanceGroup


def placed(repository: Repository, model: str, config: ModelConfig, binary: Path | None) -> ModelConfig:
    folder = repository.root / model / "1"
    if has_vllm_wrapper(config):
        use_vllm_wrapper(config := copy_of(config))
    if not (folder / MANIFEST_FILE).exists() or not config.instance_group:
        return config
    record = PlanRecord.read(folder) if gpus() else None
    plan = record if record and not record.staleness(folder) else None
    fitted, kinds = copy_of(config), {group.kind for group in config.instance_group}
    if kinds == {_Group.KIND_AUTO} and gpus():
        manifest = Manifest.read(folder)
        on_gpu = plan or _runs_on_cuda(manifest, binary)
        for group in fitted.instance_group:
            group.kind = _Group.KIND_GPU if on_gpu else _Group.KIND_CPU
            # A second copy would split the batch. For more GPUs, run a replica on each.
            if on_gpu and manifest.decoder:
                group.gpus[:] = [0]
    elif kinds == {_Group.KIND_GPU} and not gpus():
        for group in fitted.instance_group:
            group.kind = _Group.KIND_CPU
            group.ClearField("gpus")
    if fitted.backend in ("onnxruntime", "tensorrt"):
        _choose_backend(fitted, plan if fitted.instance_group[0].kind == _Group.KIND_GPU else None)
    return fitted


def placed_like(config: ModelConfig, loaded: ModelConfig) -> ModelConfig:
    """For a replica elsewhere, whose devices and plans are known only by what it has loaded."""
    if {group.kind for group in config.instance_group} != {_Group.KIND_AUTO} or not loaded.instance_group:
        return config
    fitted, place = copy_of(config), loaded.instance_group[0]
    # The plan may have no profile for more rows.
    keeps_plan = loaded.backend == "tensorrt" and config.max_batch_size <= loaded.max_batch_size
    for group in fitted.instance_group:
        if not group.gpus:
            group.kind, group.gpus[:] = place.kind, place.gpus
        if keeps_plan:
            fitted.backend, group.profile[:] = loaded.backend, place.profile
    return fitted


def describe_placement(config: ModelConfig) -> str:
    kinds = {_Group.Kind.Name(group.kind).removeprefix("KIND_") for group in config.instance_group}
    return f"{config.backend or config.platform} on {', '.join(sorted(kinds)) or 'AUTO'}"


def _choose_backend(config: ModelConfig, plan: PlanRecord | None) -> None:
    if plan and config.max_batch_size > plan.shapes.most_rows:
        plan = None
    if (backend := "tensorrt" if plan else "onnxruntime") != config.backend:
        for field in ("platform", "runtime", "default_model_filename"):
            config.ClearField(field)
        config.backend = backend
    for group in config.instance_group:
        group.profile[:] = map(str, range(len(plan.shapes.usual_rows))) if plan else []


def _runs_on_cuda(manifest: Manifest, binary: Path | None) -> bool:
    """CUDA has no kernels for the int8 graphs, nor for a decoder's attention in fp32."""
    if manifest.precision == "int8" or (manifest.decoder and manifest.precision != "fp16"):
        return False
    if own_binary(binary) and not manifest.decoder:
        return True
    return has_cuda()
