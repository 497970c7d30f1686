"""Whether a config names files that are there. Triton dies of loading a Python model that has no file."""

from pathlib import Path

from control_plane.errors import HeadwayError
from control_plane.gateway.upstreams.replica import Replica
from control_plane.triton.configs import ModelConfig
from control_plane.triton.layout import layout_fault, python_file


class UnsafeConfig(HeadwayError):
    pass


def require_files(configs: dict[str, ModelConfig], repository: Path | None) -> None:
    for model, config in configs.items():
        if (folder := _folder(repository, model)) and (fault := layout_fault(folder, config)):
            raise UnsafeConfig(fault)


def require_checkable(replica: Replica, configs: dict[str, ModelConfig], repository: Path | None) -> None:
    """Without its folder, the only file that is known to be there is the one that is loaded."""
    for model, config in configs.items():
        loaded = python_file(replica.models[model].config) if model in replica.models else None
        if (name := python_file(config)) and name != loaded and not _folder(repository, model):
            raise UnsafeConfig(
                f"it makes '{model}' run {name[:100]}, and Triton would die if that were missing: "
                "start the gateway with --repository, so that it can look"
            )


def _folder(repository: Path | None, model: str) -> Path | None:
    return repository / model if repository and (repository / model).is_dir() else None
