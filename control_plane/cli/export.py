from typing import Annotated, Literal

import typer

from control_plane.cli.common import (
    JsonOption,
    ModelsOption,
    RepositoryOption,
    parse_option,
    print_json,
    progress,
)
from control_plane.errors import BadInput
from control_plane.spec.names import checked_name


def export(
    checkpoint: Annotated[
        str | None,
        typer.Argument(help="A Hugging Face name or a folder. Without one, whatever is missing is exported."),
    ] = None,
    name: Annotated[str | None, typer.Option(metavar="M", help="The model to create or replace.")] = None,
    precision: Annotated[
        Literal["fp32", "int8"] | None,
        typer.Option(help="Default: fp32. Without a checkpoint, converts the models."),
    ] = None,
    target: Annotated[Literal["onnx"], typer.Option(help="The runtime to export for.")] = "onnx",
    models: ModelsOption = None,
    repository: RepositoryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Export a checkpoint into the model repository, checked against transformers."""
    from control_plane.export.install import change_precision, export_missing, export_model, takes_int8
    from control_plane.triton.configs import engine_of
    from control_plane.triton.repository import Repository

    if checkpoint is not None and (name is None or models):
        raise BadInput("a checkpoint needs --name, the model to create or replace (and no --model)")
    names = [parse_option("--name", checked_name, name)] if name is not None else models or []
    opened = Repository.open(repository, create=checkpoint is not None)
    if checkpoint is not None:
        export_model(opened, names[0], checkpoint, progress, precision or "fp32")
    else:
        opened.require(names)
        named, owners = bool(names), dict.fromkeys(map(opened.owner, names or opened.models()))
        names = [model for model in owners if engine_of(opened.config(model))]
        if not names:
            raise BadInput("there is no model of Headway's to export: give a checkpoint and --name")
        for model in names:
            if precision and (named or takes_int8(opened.config(model))):
                change_precision(opened, model, precision, progress)
        export_missing(opened, names, progress)
    exported = [
        {
            "model": model,
            "checkpoint": opened.manifest(model).checkpoint,
            "precision": opened.manifest(model).precision,
            "path": str(opened.weights_folder(model)),
        }
        for model in names
    ]
    if as_json:
        print_json(models=exported)
        return
    for each in exported:
        print("{model}: {checkpoint} in {precision}, at {path}".format(**each))
