"""Files that are missing from a model's folder, or in the wrong place, which Triton reports obscurely."""

import difflib
from pathlib import Path

from control_plane.triton.configs import CONFIG_FILE, ModelConfig

_PYTHON_FILE = "model.py"


def layout_fault(folder: Path, config: ModelConfig | None) -> str | None:
    """What is sure to keep the model from loading or working. `config` is None if it has none."""
    model, versions = folder.name, _versions(folder)
    if config is None and (fault := _needs_config(folder, versions)):
        return fault
    if not versions:
        if found := next(iter(sorted([*folder.glob("model.*"), *folder.glob("*/model.*")])), None):
            return f"{model}/ has no version folder: move {_shown(found, folder)} into {model}/1/"
        return f"{model}/ has no version folder: create {model}/1/, which even an ensemble needs"
    # Triton does not survive the load of a Python model without its file.
    if config is not None and (name := python_file(config)):
        for version in _served(versions, config):
            if not (version / name).is_file():
                found = next(iter(sorted([*folder.glob("*.py"), *folder.glob("*/**/*.py")])), None)
                fix = f"move {_shown(found, folder)} there, if that is the model" if found else "add it"
                return f"{model}/{version.name}/{name[:100]} is missing: {fix}"
    return None


def python_file(config: ModelConfig) -> str | None:
    """That the Python backend runs, if it is the model's."""
    name = str(config.default_model_filename)
    is_python = config.backend == "python" or (not config.backend and name.endswith(".py"))
    return name or _PYTHON_FILE if is_python and not config.platform else None


def misplaced_config(folder: Path) -> str | None:
    """Says so if the model has no config, and a file that was probably meant as one."""
    if (folder / CONFIG_FILE).exists():
        return None
    missing = f"{folder.name}/{CONFIG_FILE} is missing"
    for path in (*sorted(folder.glob("*")), *sorted(folder.glob("*/*"))):
        is_tuned = path.parent == folder / "configs" and path.name != CONFIG_FILE
        if path.is_file() and not is_tuned and _looks_like_config(path):
            if path.parent == folder:
                return f"{missing}, and {_shown(path, folder)} lies in its place: rename that"
            return f"{missing}, and one lies in {path.parent.name}/: move {_shown(path, folder)} there"
    return None


def _needs_config(folder: Path, versions: list[Path]) -> str | None:
    """Triton can make a config only from a model's file, and of a Python model only with its help."""
    files = [
        path
        for version in versions
        for path in version.iterdir()
        if not path.name.startswith(".") and not _looks_like_config(path)
    ]
    code = [path.read_bytes() for path in files if path.name == _PYTHON_FILE and path.is_file()]
    is_mute = code and not any(b"auto_complete_config" in source for source in code)
    if (is_mute or not files) and (misplaced := misplaced_config(folder)):
        return misplaced
    if versions and not files:
        return f"{folder.name}/{CONFIG_FILE} is missing, and there is no model file to make one from: add it"
    return None


def _served(versions: list[Path], config: ModelConfig) -> list[Path]:
    policy = config.version_policy
    if policy.HasField("specific"):
        return [version for version in versions if int(version.name) in policy.specific.versions]
    return versions if policy.HasField("all") else versions[-(policy.latest.num_versions or 1) :]


def _versions(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if path.name.isdecimal() and path.is_dir())
    return sorted(found, key=lambda path: int(path.name))


def _looks_like_config(path: Path) -> bool:
    name = path.name.lower()
    return ".pbtxt" in name or bool(difflib.get_close_matches(name, [CONFIG_FILE], cutoff=0.85))


def _shown(path: Path, folder: Path) -> Path:
    return path.relative_to(folder.parent)
