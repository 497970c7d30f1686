"""A real vLLM: the one that `VLLM` names, else the one on the PATH, else the build of `.ci/vllm`."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import openai

from control_plane.model_contract.vllm import SCHEDULER_CLASS
from control_plane.processes import Child
from tests.support.gateway import fetch
from tests.support.programs import reserved_port

ROOT = Path(__file__).resolve().parents[2]
CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
WITH_HEADWAY = ("--scheduler-cls", SCHEDULER_CLASS)
CONTEXT_TOKENS = 2048
_OWN = ROOT / ".tools/vllm"
_START_S = 900


def vllm_program():
    found = shutil.which(os.environ.get("VLLM") or "vllm") or shutil.which(_OWN / "bin/vllm")
    assert found, "there is no vLLM: run `make test-vllm`, which installs one"
    return Path(found)


def vllm_variables(engine_core=None):
    """Without `engine_core`, its threads are left to the kernel."""
    own = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_CPU_KVCACHE_SPACE": "1"}
    own |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind" if engine_core is None else str(engine_core)}
    if vllm_program().is_relative_to(_OWN):
        # The CPU build asks for these two.
        libraries = [*_OWN.glob("lib/libiomp5.so"), *Path("/usr/lib").glob("*/libtcmalloc_minimal.so.4")]
        own |= {"LD_PRELOAD": ":".join(map(str, libraries)), "OMP_NUM_THREADS": "1"}
    return own


def vllm_command(checkpoint=CHECKPOINT, name="small"):
    flags = [
        "--dtype=float32",
        "--enforce-eager",
        f"--max-model-len={CONTEXT_TOKENS}",
        "--disable-uvicorn-access-log",
    ]
    # On a GPU, two must fit beside each other.
    flags += [] if vllm_program().is_relative_to(_OWN) else ["--gpu-memory-utilization=0.3"]
    return [str(vllm_program()), "serve", str(checkpoint), f"--served-model-name={name}", *flags]


@contextmanager
def vllm_server(*flags, checkpoint=CHECKPOINT, engine_core=None, **variables):
    port = reserved_port()
    environment = os.environ | vllm_variables(engine_core) | {"PYTHONPATH": str(ROOT)} | variables
    command = [*vllm_command(checkpoint), "--host=127.0.0.1", f"--port={port}", *flags]
    with Child(command, env=environment) as server:
        server.url = f"http://127.0.0.1:{port}/v1"
        server.openai = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        server.request = lambda path, body=None: fetch(
            f"http://127.0.0.1:{port}{path}", body, content_type="application/json"
        )
        deadline = time.monotonic() + _START_S
        while True:
            assert server.poll() is None and time.monotonic() < deadline, server.output().decode()[-4000:]
            with suppress(OSError):
                if server.request("/health").status == 200:
                    break
            time.sleep(0.2)
        yield server


@contextmanager
def stepper():
    """Gives a function that runs a job of `vllm_stepper.py`, in vLLM's own Python."""
    python = vllm_program().resolve().with_name("python")
    command = [python if python.exists() else "python3", "-P", Path(__file__).with_name("vllm_stepper.py")]
    environment = os.environ | vllm_variables() | {"PYTHONPATH": str(ROOT)}
    with Child(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def run(**job):
            print(json.dumps(job), file=child.stdin, flush=True)
            line = child.stdout.readline()
            assert line, child.output().decode()[-4000:]
            return json.loads(line)

        yield run
