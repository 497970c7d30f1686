"""A real vLLM whose engine has a core to itself, as it would have a GPU, and the requests for it."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.rig import ANY_PORTS, HEADWAY, RESULTS, Row, started
from control_plane.load.calls import Call, Message, Metadata
from control_plane.load.driver import Run, Server
from control_plane.load.openai_calls import CompletionMaker
from control_plane.load.schedule import LengthLimits, Schedule, draw_schedule
from control_plane.load.statistics import Timings
from control_plane.load.texts import TextMaker
from control_plane.model_contract.hints import SchedulingHints
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.tuning.kinds.llm.performance import urgencies
from control_plane.tuning.live.trial import run_trial
from control_plane.tuning.search.evidence import misses_to_refute
from tests.support.vllm import CHECKPOINT, CONTEXT_TOKENS, ROOT, vllm_server

# With all its 30, one core takes longer for a token than the chat SLA allows.
LAYERS = 4
LIMITS = LengthLimits(CONTEXT_TOKENS, generates=True)
_CORES = sorted(os.sched_getaffinity(0))


def install() -> None:
    if not os.environ.get("VLLM"):
        subprocess.run([ROOT / ".ci/vllm", sys.executable], check=True)


def checkpoint() -> Path:
    """The first layers of a real one. What it says is nonsense, but each layer costs what it did."""
    if not (folder := RESULTS / f"smollm2-{LAYERS}-layers").exists():
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT, num_hidden_layers=LAYERS)
        transformers.AutoTokenizer.from_pretrained(CHECKPOINT).save_pretrained(folder)
        model.save_pretrained(folder)
    return folder


@contextmanager
def vllm(*flags: str) -> Iterator:
    """Its HTTP server, the gateway and the load share the other cores."""
    install()
    with vllm_server(*flags, checkpoint=checkpoint(), engine_core=_CORES[0]) as server:
        family = server.program().children(recursive=True)
        engines = [one for one in family if "vllm::" in " ".join(one.cmdline()).lower()]
        for process in (psutil.Process(), server.program(), *family):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, _CORES[:1] if process in engines else _CORES[1:])
        try:
            server.openai.completions.create(model="small", prompt=["time " * 200] * 8, max_tokens=8)
            yield server
        finally:
            os.sched_setaffinity(0, _CORES)


@contextmanager
def gateway(*urls: str, sla: str = "chat") -> Iterator[str]:
    """Untuned, as a new user would start it."""
    command = [HEADWAY, "serve", f"--url={','.join(urls)}", f"--sla={sla}", f"--state={RESULTS / 'state'}"]
    with started([*command, *ANY_PORTS], process_group=0) as running:
        yield f"http://{running.http_address}/v1"


def classes_for(mix: Mix, told: str) -> list[Row]:
    """What a client of bare vLLM adds to each class's requests: "nothing", its "priority", or "hints"."""
    return [
        {"priority": urgency.priority - 1 if told == "priority" else 0}
        | ({"vllm_xargs": SchedulingHints(urgency).parameters()} if told == "hints" else {})
        for urgency in urgencies(mix)
    ]


class Requests(CompletionMaker):
    def __init__(self, mix: Mix, told: str = "nothing") -> None:
        """Each also names its class in a header, which only a gateway reads."""
        super().__init__("small", TextMaker(checkpoint() / "tokenizer.json"), CONTEXT_TOKENS)
        self.mix, self._fields = mix, classes_for(mix, told)

    def call(self, message: Message, metadata: Metadata, class_index: int) -> Call:
        body = json.dumps(json.loads(message.encoded) | {"temperature": 0} | self._fields[class_index])
        return super().call(Message(body.encode(), True, message.expected_tokens), metadata, class_index)

    def of(self, schedule: Schedule) -> list[Call]:
        """With fresh texts, so that no run finds another's in the prefix cache."""
        headers = [(("x-headway-sla", own.name),) for own in self.mix.classes]
        return self.calls(schedule, np.random.default_rng(), headers)

    def run(self, url: str, schedule: Schedule, *, stops_early: bool = False) -> Run:
        misses = misses_to_refute(self.mix, len(schedule), 1.0) if stops_early else ()
        server, limit_s = Server(url, 120), schedule.duration_s + 60
        return run_trial(
            server, schedule, self.of(schedule), self.mix, limit_s, streaming=True, max_misses=misses
        )[1]


def drawn(workload: Workload, mix: Mix, count: int, limits: LengthLimits = LIMITS) -> Schedule:
    return draw_schedule(
        workload, limits, count, 1, np.random.default_rng(0), [own.share for own in mix.classes]
    )


def goodput_rps(
    passes: Callable[[float], bool], guess_rps: float, resolution: float, step: float = 1.25
) -> float:
    """The highest rate that passed, within `resolution` of one that did not. 0 if none did."""
    low, high, rate_rps = 0.0, np.inf, guess_rps
    while high > low * (1 + resolution) and rate_rps > guess_rps / 8:
        low, high = (rate_rps, high) if passes(rate_rps) else (low, rate_rps)
        rate_rps = low * step if high == np.inf else (low * high) ** 0.5 if low else high / step
    return low


def live_goodput_rps(
    requests: Requests, url: str, schedule: Schedule, guess_rps: float, resolution: float
) -> float:
    def passes(rate_rps: float) -> bool:
        run = requests.run(url, schedule.at_rate(rate_rps), stops_early=True)
        timings = Timings.of(run)
        passed = not run.cut_short and timings.meets(requests.mix)
        misses = {own.name: part.misses(own.targets) for own, part in timings.by_class(requests.mix)}
        print(
            f"   {rate_rps:.3g} requests/s: {'passed' if passed else 'failed'}, misses {misses}", flush=True
        )
        return passed

    return goodput_rps(passes, guess_rps, resolution)
