"""Chooses a `tritonserver`, and prepares what it needs to run Headway's models."""

import os
import shutil
import site
import sys
import venv
from pathlib import Path

from control_plane.errors import BadInput
from control_plane.triton.server.host import Host, require

_NGC_BINARY = "/opt/tritonserver/bin/tritonserver"
_BACKEND = """\
from control_plane.engine.{0} import {1}


class TritonPythonModel({1}):
    pass
"""
_BACKENDS = {
    "onnxruntime": _BACKEND.format("onnx_backend", "OnnxModel"),
    "tensorrt": _BACKEND.format("plan_backend", "PlanModel"),
}


def own_binary(requested: Path | None) -> Path | None:
    """The server that was asked for, or the machine's own. None means the embedded one."""
    if requested is None:
        found = shutil.which("tritonserver") or shutil.which(_NGC_BINARY)
    elif not (found := shutil.which(requested.absolute()) or shutil.which(requested)):
        raise BadInput(f"--triton-binary {requested} is not a program; check the path")
    # The wheel's binary cannot start without the preparation below, however it was named.
    if not found or Path(found).resolve().match("pytriton/tritonserver/bin/tritonserver"):
        return None
    return Path(found)


def require_startable(requested: Path | None) -> None:
    """For use before a long export, which would be wasted on a machine that cannot start Triton."""
    if own_binary(requested) is None:
        require(Host.inspect().checks())


def supply_missing_backends(backends: Path) -> None:
    for name, code in _BACKENDS.items():
        if not (backends / name).exists():
            (backends / name).mkdir()
            (backends / name / "model.py").write_text(code)


def _utf8_environment(folder: Path, version: str) -> Path:
    """One with this environment's packages, whose Python defaults to UTF-8. Returns its programs' folder.

    The stub's Python ignores the locale and every PYTHON variable, but it does run `.pth` files.
    """
    venv.create(folder, symlinks=True)
    own = [path for path in sys.path if path in (*site.getsitepackages(), site.getusersitepackages())]
    lines = [
        "import locale; locale.setlocale(locale.LC_CTYPE, 'C.UTF-8')",
        "import sys; [stream.reconfigure(encoding='utf-8') for stream in (sys.stdout, sys.stderr)]",
        *(f"import site; site.addsitedir({path!a})" for path in own),
    ]
    (folder / f"lib/python{version}/site-packages/headway.pth").write_text("\n".join(lines) + "\n")
    return folder / "bin"


def prepare(requested: Path | None, scratch: Path) -> tuple[list[str], dict[str, str]]:
    """The command, and its environment."""
    environment = {**os.environ, "TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}

    def prepend(variable: str, *folders: Path) -> None:
        environment[variable] = os.pathsep.join(filter(None, [*map(str, folders), environment.get(variable)]))

    if binary := own_binary(requested):
        # Only Headway's package is lent: its neighbours may not suit that server's Python.
        (scratch / "control_plane").symlink_to(Path(__file__).resolve().parents[2])
        prepend("PYTHONPATH", scratch)
        return [str(binary)], environment

    host = Host.inspect()
    require(host.checks())
    assert host.triton_files and host.libpython
    backends = scratch / "backends"
    # Triton refuses symbolic links here.
    shutil.copytree(host.triton_files / "backends/python", backends / "python")
    stub = host.triton_files / "python_backend_stubs" / host.python / "triton_python_backend_stub"
    shutil.copy(stub, backends / "python")
    supply_missing_backends(backends)
    # The stub's interpreter finds its environment through the first python3 on the PATH.
    prepend("PATH", _utf8_environment(scratch / "python", host.python), Path(sys.executable).parent)
    prepend(
        "LD_LIBRARY_PATH", host.libpython.parent, host.triton_files.parent.parent / "nvidia_pytriton.libs"
    )
    command = [
        str(host.triton_files / "bin/tritonserver"),
        f"--backend-directory={backends}",
        f"--cache-directory={host.triton_files / 'caches'}",
    ]
    return command, environment
