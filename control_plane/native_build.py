"""Compiles the LLM's native step, and finds what was compiled. An install runs this with no dependencies."""

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

FOLDER = Path(__file__).parent / "engine/runtimes/native"
# Fastest first.
KERNELS = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni", "-mfma"],
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "portable": [],
}
NOT_BUILT = "the LLM's native step is not built, so on a CPU it runs on ONNX Runtime, at about half the speed"
HOW_TO_BUILD = "install a C compiler, such as gcc, and then install Headway again"
# A compiler that fused products where it liked would make a row's result depend on its batch.
_FLAGS = [
    "-std=gnu11",
    "-O3",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
]


def library_path(kernels: str, folder: Path = FOLDER) -> Path:
    """Named after its sources, so that a checkout never loads one that was built before they changed."""
    return folder / f"step-{kernels}-{_sources_digest()}.so"


def is_built() -> bool:
    return library_path("portable").is_file()


def runnable_kernels(folder: Path = FOLDER) -> list[str]:
    """Fastest first."""
    portable = ctypes.CDLL(str(library_path("portable", folder)))
    portable.can_run_avx2.restype = portable.can_run_avx512.restype = ctypes.c_bool
    return [name for name in KERNELS if name == "portable" or getattr(portable, f"can_run_{name}")()]


def build(folder: Path = FOLDER, flags: Sequence[str] = ()) -> list[Path]:
    """Raises `OSError` or `CalledProcessError` where there is no compiler that can."""
    names = list(KERNELS) if platform.machine() == "x86_64" else ["portable"]
    paths = [library_path(name, folder) for name in names]

    def compile_one(name: str, path: Path) -> Path:
        command = [
            *shlex.split(os.environ.get("CC") or "cc"),
            *_FLAGS,
            *KERNELS[name],
            *shlex.split(os.environ.get("CFLAGS", "")),
            *flags,
            "-shared",
            "-fPIC",
        ]
        sources = sorted(FOLDER.glob("c/*.c"))
        subprocess.run([*command, "-o", path.with_suffix(".new"), *sources, "-pthread", "-lm"], check=True)
        return path

    with ThreadPoolExecutor() as pool:
        # Only once all have compiled, so that the portable one stands for the rest.
        for path in list(pool.map(compile_one, names, paths)):
            path.with_suffix(".new").replace(path)
    for stale in set(folder.glob("step-*.so")) - set(paths):
        stale.unlink()
    return paths


@cache
def _sources_digest() -> str:
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in sorted(FOLDER.glob("c/*.[ch]")))
    ).hexdigest()[:12]
