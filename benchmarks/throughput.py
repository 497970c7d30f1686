"""Tokens a second at 32 × (128 in, 32 out), beside one request at a time and OpenVINO GenAI."""

import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import uvloop

from benchmarks.rig import Row, Traffic, repository, triton
from control_plane.load.driver import Server, closed_loop
from control_plane.machine import die_with_parent
from control_plane.spec.workload import Workload

PEERS = Path(".peers").resolve()
REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 32, 128, 32
ROUNDS = 5


def _install_openvino(checkpoint: str) -> Path:
    """In an environment of its own, since it needs other versions of what Headway uses."""
    model = PEERS / "openvino-fp32"
    if not (model / "openvino_model.xml").exists():
        lock = Path(__file__).with_name("peers.lock")
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run([PEERS / "bin/pip", "install", "-q", "--no-compile", "-c", lock, "torch"], check=True)
        # Without dependencies: optimum-intel asks for torchvision, which fails beside a CPU build of torch.
        subprocess.run(
            [PEERS / "bin/pip", "install", "-q", "--no-compile", "--no-deps", "-r", lock], check=True
        )
        export = [
            "export",
            "openvino",
            "-m",
            checkpoint,
            "--task",
            "text-generation-with-past",
            "--weight-format",
            "fp32",
        ]
        subprocess.run([PEERS / "bin/optimum-cli", *export, model], check=True, capture_output=True)
    return model


def throughput() -> Iterator[Row]:
    rates = defaultdict(list)
    with triton("chat", config_name=None) as server:
        traffic = Traffic("chat", Workload(prompt_tokens=PROMPT_TOKENS, output_tokens=OUTPUT_TOKENS))

        def ours(requests: int, callers: int) -> float:
            run = uvloop.run(
                closed_loop(
                    Server(server.grpc_address), traffic.draw(requests)[1], callers, send_s=120, limit_s=120
                )
            )
            assert sum(each.tokens for each in run.outcomes) == requests * OUTPUT_TOKENS
            return requests * (PROMPT_TOKENS + OUTPUT_TOKENS) / run.seconds

        model = _install_openvino(repository().manifest("chat").checkpoint)
        command = [PEERS / "bin/python", Path(__file__).with_name("openvino_peer.py"), model]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, preexec_fn=die_with_parent
        ) as peer:

            def theirs(requests: int) -> float:
                print(requests, PROMPT_TOKENS, OUTPUT_TOKENS, file=peer.stdin, flush=True)
                return float(peer.stdout.readline())

            theirs(REQUESTS)
            ours(REQUESTS, REQUESTS)
            for _ in range(ROUNDS):
                rates["one at a time"].append(ours(4, 1))
                rates["32 at once"].append(ours(REQUESTS, REQUESTS))
                rates["OpenVINO GenAI fp32"].append(theirs(REQUESTS))
    for name, rounds in rates.items():
        # Round by round, since neighbours in time share the machine's speed.
        ratio = median(batched / other for batched, other in zip(rates["32 at once"], rounds, strict=True))
        yield {
            "engine": name,
            "tokens_a_second": median(rounds),
            "headway_over_it": ratio,
            "rounds": [round(r) for r in rounds],
        }
