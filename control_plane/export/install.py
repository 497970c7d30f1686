"""Runs an export and moves its result into a repository, whole or not at all."""

import fcntl
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from control_plane.errors import BadInput, HeadwayError
from control_plane.export.checkpoint import resolve
from control_plane.files import replace_directory
from control_plane.model_contract.manifest import KINDS_BY_PRECISION, ImageShape, Kind, Manifest, Precision
from control_plane.processes import PYTHON, Child
from control_plane.triton.configs import Engine, ModelConfig, engine_of, parameter
from control_plane.triton.repository import Repository

Progress = Callable[[str], None]
_ENGINES: dict[Kind, Engine] = {
    "decoder": Engine.DECODER,
    "encoder": Engine.EMBEDDER,
    "reranker": Engine.RERANKER,
    "transcriber": Engine.TRANSCRIBER,
    "image_classifier": Engine.IMAGE_CLASSIFIER,
}


def export_missing(repository: Repository, models: Iterable[str], progress: Progress) -> None:
    """Exports each of Headway's own models that has no weights yet, from the checkpoint its config names."""
    for model in models:
        if not repository.needs_export(model):
            continue
        with draft_folder(repository) as draft:
            # Another process may have done it while this one waited its turn.
            if repository.needs_export(model):
                checkpoint = parameter(repository.config(model), "checkpoint")
                _export(repository, model, checkpoint, draft, progress, "fp32")


def takes(config: ModelConfig, precision: Precision) -> bool:
    return any(engine_of(config) is _ENGINES[kind] for kind in KINDS_BY_PRECISION[precision])


def change_precision(repository: Repository, model: str, precision: Precision, progress: Progress) -> None:
    """Exports the model from its own checkpoint, unless its weights are in that precision already."""
    if repository.needs_export(model):
        checkpoint = parameter(repository.config(model), "checkpoint")
        export_model(repository, model, checkpoint, progress, precision)
    elif (manifest := repository.manifest(model)).precision != precision:
        export_model(repository, model, manifest.checkpoint, progress, precision)


def export_model(
    repository: Repository, model: str, checkpoint: str, progress: Progress, precision: Precision = "fp32"
) -> None:
    """Creates `model`, or replaces its weights."""
    with draft_folder(repository) as draft:
        _export(repository, model, resolve(checkpoint), draft, progress, precision)


def _export(
    repository: Repository, model: str, checkpoint: str, draft: Path, progress: Progress, precision: Precision
) -> None:
    exists = model in repository.models()
    engine = engine_of(repository.config(model)) if exists else None
    if exists and engine is None:
        raise BadInput(
            f"'{model}' is not a model that Headway exports, so it is left alone: use another --name"
        )
    progress(f"{model}: exporting {checkpoint} in {precision}")
    wanted_kind = [kind for kind, its_engine in _ENGINES.items() if its_engine is engine]
    check = _run_worker(checkpoint, str(draft), precision, *wanted_kind)
    manifest = Manifest.read(draft)
    if manifest.image and exists:
        _refuse_other_shape(model, repository.config(model), manifest.image, checkpoint)
    elif manifest.image:
        repository.add_classifier(model, manifest.image, checkpoint)
    elif not exists:
        repository.add_model(model, _ENGINES[manifest.kind], checkpoint)
    target = repository.weights_folder(model)
    for code in target.glob("*.py"):
        shutil.copy(code, draft)
    replace_directory(draft, target)
    progress(f"{model}: exported, {check}")


def _refuse_other_shape(model: str, config: ModelConfig, shape: ImageShape, checkpoint: str) -> None:
    """Its clients and its tuned configs rely on the shape, and its config is never rewritten."""
    declared = [list(tensor.dims) for tensor in (*config.input, *config.output)]
    if declared != [shape.pixel_dims, [shape.labels]]:
        raise BadInput(
            f"cannot export {checkpoint}: its shapes are {shape.pixel_dims} -> [{shape.labels}], but those "
            f"of '{model}' are {' -> '.join(map(str, declared))}: use another --name"
        )


def _run_worker(checkpoint: str, *arguments: str) -> str:
    return run_module("worker", f"cannot export {checkpoint}", checkpoint, *arguments)


def run_module(name: str, failure: str, *arguments: str) -> str:
    """One of this package's, whose last line of output is its outcome."""
    command = [*PYTHON, "-m", f"control_plane.export.{name}", *arguments]
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with Child(command, env=environment, stdout=subprocess.PIPE) as child:
        printed, _ = child.communicate()
        if child.returncode:
            raise HeadwayError(f"{failure}: it {child.ending()}")
    outcome = json.loads(printed.splitlines()[-1])
    if "error" in outcome:
        raise (BadInput if outcome["bad_input"] else HeadwayError)(f"{failure}: {outcome['error']}")
    return str(outcome["check"])


@contextmanager
def draft_folder(repository: Repository) -> Iterator[Path]:
    """An empty folder on the repository's file system, for one export at a time."""
    draft = repository.root / ".export"
    with ExitStack() as stack:
        stack.callback(os.close, lock := os.open(repository.root, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(draft, ignore_errors=True)  # left by an export that was killed
        draft.mkdir()
        stack.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
