"""Headway's scheduler against vLLM's priority policy at its best token budget. No gateway helps either."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.policies import MIX, clipped_trace, trace_path
from benchmarks.rig import Row
from benchmarks.vllm.rig import Requests, classes_for, drawn, goodput_rps, install, live_goodput_rps, vllm
from control_plane.load.schedule import Schedule
from control_plane.load.statistics import Timings
from control_plane.model_contract.vllm import SCHEDULER_CLASS
from control_plane.spec.mix import Mix, load_sla_mix
from control_plane.spec.trace import TraceOptions
from control_plane.spec.workload import load_workload
from control_plane.tuning.storage.profiles import find_profile
from tests.support.vllm import WITH_HEADWAY, stepper

MIXES = {" ".join(slas): load_sla_mix(slas).mix("small", streaming=True) for slas in (MIX, ["chat"])}
# So that one core carries about as many requests a second as the simulated GPU does.
SCALED_DOWN = TraceOptions(length_scale=0.1, max_prompt_tokens=400, max_output_tokens=100)
# Enough that the mix has 100 of chat, so that one miss does not decide a rate.
LIVE_REQUESTS, SIMULATED_REQUESTS = 400, 3000
LIVE_BUDGETS, SIMULATED_BUDGETS = (96, 160, 320), (256, 512, 1024, 2048)
OURS, THEIRS = "Headway's scheduler", "vLLM's priority policy"


def live() -> Iterator[Row]:
    """The priority policy's budget is the one that comes nearest to the SLA at Headway's goodput."""
    workload = load_workload(trace_path(), SCALED_DOWN)
    with ExitStack() as stack:

        def start(budget: int, *flags: str) -> str:
            sizes = f"--max-num-batched-tokens={budget}", f"--max-num-seqs={min(budget, 128)}"
            return stack.enter_context(vllm(*flags, *sizes)).url

        ours = start(2048, *WITH_HEADWAY)
        theirs = {budget: start(budget, "--scheduling-policy=priority") for budget in LIVE_BUDGETS}
        for name, mix in MIXES.items():
            schedule, requests = drawn(workload, mix, LIVE_REQUESTS), Requests(mix, "priority")
            ours_rps = live_goodput_rps(Requests(mix, "hints"), ours, schedule, 10, 0.06)
            yield {"sla": name, "scheduler": OURS, "goodput_rps": ours_rps}
            pilot = schedule.first(LIVE_REQUESTS // 2).at_rate(0.85 * (ours_rps or 10))
            ratios = {
                n: round(Timings.of(requests.run(url, pilot)).worst_slo_ratio(mix), 2)
                for n, url in theirs.items()
            }
            budget = min(ratios, key=ratios.get)
            found_rps = live_goodput_rps(requests, theirs[budget], schedule, ours_rps or 10, 0.06)
            yield {
                "sla": name,
                "scheduler": THEIRS,
                "pilots": ratios,
                "step_tokens": budget,
                "goodput_rps": found_rps,
            }


def simulated() -> Iterator[Row]:
    """vLLM's real scheduler class, with steps that overlap their planning, and the `a100-7b` step times."""
    install()
    performance = find_profile("a100-7b", None).performance
    cost = performance.cost
    times = {
        "by_tokens": cost.tokens.table(max(SIMULATED_BUDGETS)),
        "decode_s": cost.decode_s,
        "context_s": cost.decode_context_s,
        "attention_s": cost.chunk_attention_s,
    }
    usual = {
        "cost": times,
        "sequences": 256,
        "kv_tokens": performance.kv_tokens,
        "overlaps": True,
        "max_steps": 10**6,
        "max_tokens": 1000,
    }
    with stepper() as run:
        for name, mix in MIXES.items():
            schedule, guess_rps = drawn(clipped_trace(), mix, SIMULATED_REQUESTS, performance.limits), 7.0
            for scheduler, budget in ((OURS, 2048), *((THEIRS, budget) for budget in SIMULATED_BUDGETS)):
                told = classes_for(mix, "hints" if scheduler == OURS else "priority")
                job = usual | {
                    "classes": [
                        {"priority": own["priority"], "hints": own.get("vllm_xargs")} for own in told
                    ],
                    "step_tokens": budget,
                    "policy": "fcfs" if scheduler == OURS else "priority",
                    "scheduler_cls": SCHEDULER_CLASS if scheduler == OURS else None,
                }
                found_rps = goodput_rps(partial(_passes, partial(run, **job), schedule, mix), guess_rps, 0.02)
                guess_rps = found_rps or guess_rps
                yield {
                    "sla": name,
                    "scheduler": scheduler,
                    "step_tokens": budget,
                    "simulated_goodput_rps": found_rps,
                }


def _passes(run, schedule: Schedule, mix: Mix, rate_rps: float) -> bool:
    own = schedule.at_rate(rate_rps)
    columns = own.at_s, own.prompt_tokens, own.output_tokens, own.classes
    done = run(requests=list(zip(*(column.tolist() for column in columns), strict=True)))
    assert done["tokens"] == own.output_tokens.tolist()
    first_at, last_at = np.array(done["first_at"]), np.array(done["last_at"])
    tpots_s = (last_at - first_at) / (own.output_tokens - 1).clip(1)
    return Timings(own.at_s, first_at - own.at_s, tpots_s, own.classes).meets(mix)
