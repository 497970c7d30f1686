"""Decides which TensorRT plans to build and for which shapes, and puts them into a repository."""

from collections.abc import Iterable
from pathlib import Path

from control_plane.errors import BadInput, HeadwayError
from control_plane.export.install import Progress, draft_folder, run_module
from control_plane.gpus import gpus
from control_plane.model_contract.manifest import PLAN_FILE, PLAN_KINDS, Manifest
from control_plane.spec.workload import Workload
from control_plane.triton.configs import read_config
from control_plane.triton.plans import PlanRecord, PlanShapes, circumstances, tensorrt_version
from control_plane.triton.repository import Repository

MAX_PROFILES = 3
_UNTUNED_ROWS = 8


def require_tensorrt() -> None:
    if not gpus():
        raise HeadwayError(
            "TensorRT needs an NVIDIA GPU, and none was found: use --target onnx on this machine"
        )
    if not (version := tensorrt_version()):
        raise HeadwayError("TensorRT is not installed: install Headway with its 'gpu' extra")
    if int(version.partition(".")[0]) < 10:
        raise HeadwayError(f"TensorRT {version} is too old: install 10 or 11")


def plan_shapes(repository: Repository, model: str, workload: Workload) -> PlanShapes:
    """For the batch sizes that its tuned configs prefer, up to the largest that any config allows."""
    holder, manifest = repository.weights_folder(model).parent.name, repository.manifest(model)
    tuned = {
        name: [read_config(path) for path in sorted((repository.root / name / "configs").glob("*.pbtxt"))]
        for name in (model, holder)
    }
    max_rows = max(1, *(config.max_batch_size for config in (repository.config(holder), *tuned[holder])))
    preferred = [
        max(config.dynamic_batching.preferred_batch_size, default=config.max_batch_size)
        for config in tuned[model]
    ]
    usual_rows = sorted({min(max(rows, 1), max_rows) for rows in preferred or [_UNTUNED_ROWS]})
    usual_tokens = min(workload.for_model(model).prompt_tokens.median, manifest.max_tokens)
    return PlanShapes(usual_rows[-MAX_PROFILES:], max_rows, usual_tokens, manifest.max_tokens)


def build_plan(
    repository: Repository, model: str, precision: str, workload: Workload, progress: Progress
) -> None:
    folder, manifest = repository.weights_folder(model), repository.manifest(model)
    if manifest.kind not in PLAN_KINDS:
        raise BadInput(f"'{model}' is no embedder, reranker or image model: on a GPU, ONNX Runtime runs it")
    if manifest.precision not in ("fp32", precision):
        raise BadInput(f"'{model}' is in {manifest.precision}: export it with --precision fp32 first")
    record = PlanRecord(precision, plan_shapes(repository, model, workload), circumstances(folder))
    if PlanRecord.read(folder) == record and not record.staleness(folder):
        progress(f"{model}: its plan is up to date")
        return
    _build(repository, folder, record, progress)


def refresh_plans(repository: Repository, models: Iterable[str], progress: Progress) -> None:
    """A plan loads only on the GPU and the TensorRT that built it. With neither, the ONNX graph serves."""
    if not (gpus() and tensorrt_version()):
        return
    for model in models:
        folder = repository.root / model / "1"
        if (record := PlanRecord.read(folder)) and (reason := record.staleness(folder)):
            progress(f"{model}: its plan is stale, since {reason}")
            renewed = PlanRecord(record.precision, record.shapes, circumstances(folder))
            _build(repository, folder, renewed, progress)


def _build(repository: Repository, folder: Path, record: PlanRecord, progress: Progress) -> None:
    name, shapes = folder.parent.name, record.shapes
    lengths = (
        f" and {shapes.usual_tokens} tokens" if Manifest.read(folder).kind in ("encoder", "reranker") else ""
    )
    progress(f"{name}: building a plan in {record.precision}, for batches of {shapes.usual_rows}{lengths}")
    with draft_folder(repository) as draft:
        record.write(draft)
        check = run_module("plan_builder", f"cannot build a plan for '{name}'", str(folder), str(draft))
        (draft / PLAN_FILE).replace(folder / PLAN_FILE)
        record.write(folder)
    progress(f"{name}: built; {check}")
