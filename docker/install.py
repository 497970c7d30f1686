"""The images' Python install steps: `PYTHON docker/install.py gateway|tools|engine [--gpu]`.

gateway  the `headway` command without what only export and the engine use, and so without torch
tools    the whole command, for a machine that has a `tritonserver` of its own
engine   what Headway's models import, for the Python that Triton's backend runs
"""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NGC_BACKENDS = Path("/opt/tritonserver/backends")
ENGINE = {"av", "cuda-bindings", "llguidance", "onnx", "onnxruntime", "tokenizers"}
NOT_FOR_A_GATEWAY = {
    "av",
    "llguidance",
    "nvidia-pytriton",
    "onnx",
    "onnxruntime",
    "onnxscript",
    "torch",
    "transformers",
}


def pip(*arguments: object) -> None:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *map(str, arguments)]
    subprocess.run(command, check=True)


def engine_requirements(wanted: list[str]) -> list[str]:
    """Beside vLLM, every installed package keeps its version, and only what is missing is added."""
    installed = {normalized(each.name): each.version for each in distributions()}
    if "vllm" not in installed:
        return wanted
    with tempfile.NamedTemporaryFile("w", suffix=".txt", delete=False) as pins:
        pins.writelines(f"{name}=={version}\n" for name, version in installed.items())
    missing = [each for each in wanted if normalized(re.match(r"[\w-]+", each)[0]) not in installed]
    return ["--constraint", pins.name, *(missing or ["pip"])]


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def main(part: str, *options: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    named = {re.match(r"[\w-]+", each)[0]: each for each in project["dependencies"]}
    wanted = {
        "gateway": named.keys() - NOT_FOR_A_GATEWAY,
        "tools": named.keys() - {"nvidia-pytriton"},
        "engine": ENGINE,
    }[part]
    if "--gpu" in options:
        named["onnxruntime"], tensorrt = project["optional-dependencies"]["gpu"]
        if part == "tools":
            # A plan loads only on the TensorRT that built it, and NGC's images state theirs.
            version = ".".join(re.findall(r"\d+", os.environ.get("TRT_VERSION", ""))[:3])
            pip(f"tensorrt=={version}.*" if version else tensorrt)
    if part == "engine":
        # Without the lock file, which would replace the NumPy that Triton's backend was built for.
        pip(*engine_requirements([named[name] for name in sorted(wanted)]))
    else:
        pip("--constraint", ROOT / "requirements.lock", *(named[name] for name in sorted(wanted)))
        pip("--no-deps", ROOT)
    if part == "tools" and NGC_BACKENDS.is_dir():
        # NGC's image for vLLM has no ONNX Runtime backend.
        sys.path.insert(0, str(ROOT))
        from control_plane.triton.server.launch import supply_missing_backends

        supply_missing_backends(NGC_BACKENDS)


if __name__ == "__main__":
    main(*sys.argv[1:])
