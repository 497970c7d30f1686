"""Goodput under the chat SLA at an OpenAI-compatible URL: Headway's, and vLLM's at its best."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial

import numpy as np
import uvloop

from benchmarks import llm_peers
from benchmarks.rig import Row, Traffic, chat_in, chat_url
from control_plane.load.driver import Run, Server, closed_loop
from control_plane.load.openai_calls import CompletionMaker
from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.load.statistics import Timings, quantile
from control_plane.spec.mix import Mix
from control_plane.spec.workload import Workload
from control_plane.tuning.live.trial import run_trial
from control_plane.tuning.result import Trial
from control_plane.tuning.search.bracket import bracket

ROUNDS, SAMPLE, RUNG = 3, 200, 1.1
# A trial at a lower rate would take too long.
_MAX_TRIALS, _LEAST_RPS = 8, 1
_PILOT_S, _PILOT_LOAD = 15, 0.7
_VLLM_FLAGS = ("--no-enforce-eager", "--no-enforce-eager --max-num-batched-tokens=64 --max-num-seqs=32")


class _Load:
    def __init__(self) -> None:
        self._traffic = Traffic("chat")
        self._maker = CompletionMaker("chat", self._traffic.texts, 512)
        self._random = np.random.default_rng()

    def draw(self, count: int) -> Schedule:
        return draw_schedule(Workload(), self._maker.limits, count, 1, self._random)

    def capacity_rps(self, url: str) -> float:
        """The first requests only warm it up."""
        for count in (8, 32):
            calls = self._maker.calls(self.draw(count), self._random)
            run = uvloop.run(closed_loop(Server(url), calls, 16, send_s=60, limit_s=120))
        return count / run.seconds

    def trial(self, url: str, schedule: Schedule, *, stop_early: bool = True) -> tuple[Trial, Run]:
        calls, mix = self._maker.calls(schedule, self._random), Mix.single(self._traffic.targets)
        limit_s = schedule.duration_s + 60
        allowed = [mix.classes[0].targets.allowed_misses(len(schedule))] * stop_early
        return run_trial(Server(url), schedule, calls, mix, limit_s, streaming=True, max_misses=allowed)

    def goodput_rps(self, url: str, schedule: Schedule, guess_rps: float) -> float:
        """A rate that passed, a rung under one that failed. NaN if there was none."""
        passed, failed = bracket(
            lambda rung: self.trial(url, schedule.at_rate(guess_rps * RUNG**rung))[0].passed,
            0,
            lambda rung, strides: (
                rung + strides if guess_rps * RUNG ** (rung + strides) >= _LEAST_RPS else None
            ),
            lambda passed, failed: (passed + failed) // 2 if failed - passed > 1 else None,
            _MAX_TRIALS,
        )
        return math.nan if passed is None or failed is None else guess_rps * RUNG**passed

    def slo_ratio(self, url: str, schedule: Schedule) -> float:
        run = self.trial(url, schedule, stop_early=False)[1]
        return quantile(Timings.of(run).slo_ratio(self._traffic.targets), 0.9)


def _best_vllm(stack: ExitStack, load: _Load) -> tuple[str, Row]:
    """The URL of the one whose flags do best in a pilot. The others are stopped."""
    checkpoint = chat_in("fp32").manifest("chat").checkpoint
    stacks = {flags: stack.enter_context(ExitStack()) for flags in _VLLM_FLAGS}
    urls = {
        flags: own.enter_context(llm_peers.vllm(checkpoint, "--dtype=bfloat16", *flags.split()))
        for flags, own in stacks.items()
    }
    rate_rps = _PILOT_LOAD * max(map(load.capacity_rps, urls.values()))
    pilot = load.draw(round(rate_rps * _PILOT_S)).at_rate(rate_rps)
    slo_ratios = {flags: round(load.slo_ratio(url, pilot), 2) for flags, url in urls.items()}
    best = min(slo_ratios, key=slo_ratios.get)
    for flags in stacks.keys() - {best}:
        stacks[flags].close()
    return urls[best], {"pilot_rps": rate_rps, "p90_share_of_target": slo_ratios}


def _rounds(load: _Load, engines: dict[str, Callable[[], AbstractContextManager[str]]]) -> Iterator[Row]:
    """In each round all get the same arrivals."""
    found_rps = {name: [] for name in engines}
    for _ in range(ROUNDS):
        schedule = load.draw(SAMPLE)
        for name, own in found_rps.items():
            with engines[name]() as url:
                guesses_rps = [_PILOT_LOAD * load.capacity_rps(url), *filter(math.isfinite, own)]
                own.append(round(load.goodput_rps(url, schedule, guesses_rps[-1]), 2))
            yield {"engine": name, "goodput_rps": own[-1]}
    for name, own in found_rps.items():
        ratios = {f"{p}_over_it": float(np.nanmedian(np.divide(found_rps[p], own))) for p in ("fp32", "int8")}
        yield {"engine": name, "rounds": own, **ratios}


def goodput() -> Iterator[Row]:
    """Headway runs only in its turn, since even an idle gateway takes time from vLLM's pinned threads."""
    load = _Load()
    with ExitStack() as stack:
        vllm_url, pilot = _best_vllm(stack, load)
        yield pilot
        engines = {precision: partial(chat_url, chat_in(precision)) for precision in ("int8", "fp32")}
        engines["vLLM"] = partial(nullcontext, vllm_url)
        engines["fp32 on ONNX Runtime"] = partial(chat_url, chat_in("fp32"), runtime="onnx")
        yield from _rounds(load, engines)
