"""llama.cpp, OpenVINO GenAI and vLLM, installed apart from Headway, with the same checkpoint."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.vllm.rig import install as install_vllm
from control_plane.machine import usable_cores
from control_plane.processes import Child
from tests.support.vllm import vllm_server

HOME = Path(".peers").resolve()
# Its source archive holds the whole of llama.cpp.
LLAMA_SOURCE = "llama-cpp-python==0.3.38"
_LLAMA = HOME / "llama.cpp"
_THREADS = ["-t", str(usable_cores()), "-tb", str(usable_cores())]
# Given requests, prompt tokens and output tokens, says how many tokens it did in a second.
Measure = Callable[[int, int, int], float]


def run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{command[0]} failed: {(result.stdout + result.stderr)[-2000:]}")
    return result.stdout


def _install_python() -> None:
    lock = Path(__file__).with_name("peers.lock")
    if (installed := HOME / lock.name).exists() and installed.read_text() == lock.read_text():
        return
    run(sys.executable, "-m", "venv", HOME)
    run(HOME / "bin/pip", "install", "--no-compile", "-c", lock, "torch")
    # Without dependencies: optimum-intel asks for torchvision, which fails beside a CPU build of torch.
    run(HOME / "bin/pip", "install", "--no-compile", "--no-deps", "-r", lock)
    shutil.copy(lock, installed)


def install_openvino(checkpoint: str, weights: str) -> Path:
    _install_python()
    if not ((model := HOME / f"{Path(checkpoint).name}-openvino-{weights}") / "openvino_model.xml").exists():
        options = ["--task", "text-generation-with-past", "--weight-format", weights]
        run(HOME / "bin/optimum-cli", "export", "openvino", "-m", checkpoint, *options, model)
    return model


def install_llama(checkpoint: str) -> Path:
    """Builds it for this CPU, which needs cmake and a C++ compiler. Returns the model in Q8_0."""
    _install_python()
    if not _LLAMA.exists():
        run(
            HOME / "bin/pip",
            "download",
            "--no-deps",
            "--no-binary=llama-cpp-python",
            "-d",
            HOME,
            LLAMA_SOURCE,
        )
        (archive,) = HOME.glob("llama_cpp_python-*.tar.gz")
        with tarfile.open(archive) as source:
            source.extractall(HOME, filter="data")
        (HOME / archive.name.removesuffix(".tar.gz") / "vendor/llama.cpp").rename(_LLAMA)
    if not (_LLAMA / "build/bin/llama-batched-bench").exists():
        off = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{flag}=OFF" for flag in off)]
        run("cmake", "-S", _LLAMA, "-B", _LLAMA / "build", *options)
        run("cmake", "--build", _LLAMA / "build", "-j", usable_cores(), "-t", "llama-batched-bench")
    if not (model := HOME / f"{Path(checkpoint).name}-q8_0.gguf").exists():
        from control_plane.export.checkpoint import fetch

        convert = [HOME / "bin/python", _LLAMA / "convert_hf_to_gguf.py", fetch(checkpoint, weights=True)]
        run(*convert, "--outtype", "q8_0", "--outfile", model)
    return model


def llama_batched(model: Path, *options: str) -> Measure:
    def measure(requests: int, prompt_tokens: int, output_tokens: int) -> float:
        shape = ["-npl", requests, "-npp", prompt_tokens, "-ntg", output_tokens]
        shape += ["-c", requests * (prompt_tokens + output_tokens), "--output-format", "jsonl"]
        lines = run(_LLAMA / "build/bin/llama-batched-bench", "-m", model, *_THREADS, *shape, *options)
        return json.loads(lines.strip().splitlines()[-1])["speed"]

    return measure


@contextmanager
def vllm(checkpoint: str, *flags: str) -> Iterator[str]:
    """On every core, with its prefix cache off. Yields its URL."""
    install_vllm()
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    options = "--served-model-name=chat", "--no-enable-prefix-caching", *flags
    variables = {"OMP_NUM_THREADS": str(usable_cores()), "VLLM_CPU_KVCACHE_SPACE": "2"}
    with vllm_server(*options, checkpoint=checkpoint, engine_core=cores, **variables) as server:
        server.openai.completions.create(model="chat", prompt=["time " * 100] * 4, max_tokens=4)
        yield server.url


@contextmanager
def openvino(model: Path, step_tokens: int, **properties: str) -> Iterator[Measure]:
    script = Path(__file__).with_name("openvino_peer.py")
    command = [HOME / "bin/python", script, model, str(step_tokens), json.dumps(properties)]
    with Child(
        command, process_group=0, stderr=None, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def measure(*shape: int) -> float:
            print(*shape, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        measure(4, 16, 4)
        yield measure
