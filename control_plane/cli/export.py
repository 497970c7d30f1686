from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from control_plane.cli.common import (
    JsonOption,
    ModelsOption,
    RepositoryOption,
    print_json,
    progress,
)
from control_plane.errors import BadInput, parse_option
from control_plane.spec.names import checked_name

if TYPE_CHECKING:
    from control_plane.model_contract.manifest import Precision
    from control_plane.triton.repository import Repository


def export(
    checkpoint: Annotated[
        str | None,
        typer.Argument(help="A Hugging Face name or a folder. Without one, whatever is missing is exported."),
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="M", help="The model to create or replace.")] = None,
    precision: Annotated[
        Literal["fp32", "fp16", "int8"] | None,
        typer.Option(help="Default: fp32, and fp16 for a plan. Without a checkpoint, converts the models."),
    ] = None,
    target: Annotated[
        Literal["onnx", "tensorrt", "vllm"], typer.Option(help="The runtime to export for.")
    ] = "onnx",
    workload: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The lengths that a plan is optimized for.")
    ] = None,
    tensor_parallel: Annotated[
        int, typer.Option(min=1, max=1024, help="vLLM: GPUs that share each layer.")
    ] = 1,
    pipeline_parallel: Annotated[int, typer.Option(min=1, max=1024, help="vLLM: stages of layers.")] = 1,
    max_context_tokens: Annotated[
        int | None,
        typer.Option(min=16, max=1 << 20, help="vLLM: the longest prompt and answer. Default: up to 8,192."),
    ] = None,
    models: ModelsOption = None,
    repository: RepositoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export a checkpoint into the model repository, checked against transformers."""
    from control_plane.export.plans import build_plan, require_tensorrt
    from control_plane.export.vllm_folder import write_vllm_model
    from control_plane.model_contract.manifest import PLAN_KINDS
    from control_plane.spec.workload import Workload, load_workload
    from control_plane.triton.repository import Repository

    if checkpoint is not None and (name is None or models):
        raise BadInput("a checkpoint needs --name, the model to create or replace (and no --model)")
    if target == "vllm" and (checkpoint is None or precision):
        raise BadInput(
            "--target vllm needs a checkpoint and --name, and takes its precision from the checkpoint"
        )
    if (target != "vllm" and tensor_parallel * pipeline_parallel > 1) or (target != "tensorrt" and workload):
        raise BadInput("--workload is for --target tensorrt, and the parallel options for --target vllm")
    if max_context_tokens and target != "vllm":
        raise BadInput(
            "--max-context-tokens is for --target vllm: other models have it in their config.pbtxt"
        )
    if target == "tensorrt":
        if precision == "int8":
            raise BadInput("a plan is built in fp16 or fp32: int8 is for the CPU")
        require_tensorrt()
    lengths = load_workload(workload) if workload else Workload()
    names = [parse_option("--name", checked_name, name)] if name is not None else models or []
    opened = Repository.open(repository, create=checkpoint is not None)
    if checkpoint is not None and target == "vllm":
        path = write_vllm_model(
            opened, names[0], checkpoint, tensor_parallel, pipeline_parallel, max_context_tokens
        )
        exported = [
            {"model": names[0], "checkpoint": checkpoint, "precision": "its own precision", "path": str(path)}
        ]
    else:
        is_named = bool(names)
        names = _to_onnx(opened, names, checkpoint, precision if target == "onnx" else None)
        if target == "tensorrt":
            names = [model for model in names if is_named or opened.manifest(model).kind in PLAN_KINDS]
            for model in names:
                build_plan(opened, model, precision or "fp16", lengths, progress)
        exported = [
            {
                "model": model,
                "checkpoint": opened.manifest(model).checkpoint,
                "precision": opened.manifest(model).precision if target == "onnx" else precision or "fp16",
                "path": str(opened.weights_folder(model)),
            }
            for model in names
        ]
    if as_json:
        print_json(models=[entry | {"target": target} for entry in exported])
        return
    for entry in exported:
        print("{model}: {checkpoint} in {precision}, at {path}".format(**entry))


def _to_onnx(
    repository: "Repository", named: list[str], checkpoint: str | None, precision: "Precision | None"
) -> list[str]:
    from control_plane.export.install import change_precision, export_missing, export_model, takes
    from control_plane.triton.configs import engine_of

    if checkpoint is not None:
        export_model(repository, named[0], checkpoint, progress, precision or "fp32")
        return named
    repository.require(named)
    owners = dict.fromkeys(map(repository.owner, named or repository.models()))
    if not (models := [model for model in owners if engine_of(repository.config(model))]):
        raise BadInput("there is no model of Headway's to export: give a checkpoint and --name")
    for model in models:
        if precision and (named or takes(repository.config(model), precision)):
            change_precision(repository, model, precision, progress)
    export_missing(repository, models, progress)
    return models
