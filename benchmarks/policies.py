"""Every step policy on a real trace, simulated and live, and how well the simulator matches the engine."""

import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rig import Row, chat_in, headway_json, machine_gflops
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.spec.mix import load_sla_mix
from control_plane.spec.trace import TraceOptions
from control_plane.spec.workload import Workload, load_workload
from control_plane.tuning.budget import Budget
from control_plane.tuning.commands.compare_policies import PolicyComparison
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.opening import opened
from control_plane.tuning.request import TuneRequest
from control_plane.tuning.storage.profiles import find_profile

MIX = ["chat:30", "documents:50", "analytics:20"]
CLIPPED = ["--max-prompt-tokens=3000", "--max-output-tokens=1000"]
SCALED_DOWN = TraceOptions(length_scale=0.06, max_prompt_tokens=180, max_output_tokens=60)
LIVE_S, ACCURACY_S = 35, 90
_PROFILING = Budget("benchmark", math.inf)


def _trace() -> Path:
    if not (path := Path(os.environ.get("TRACE", ""))).is_file():
        sys.exit("this benchmark needs the Azure LLM inference trace of 2023, conversations: set TRACE=FILE")
    return path


def clipped_trace() -> Workload:
    return load_workload(_trace(), TraceOptions(max_prompt_tokens=3000, max_output_tokens=1000))


def simulated() -> Iterator[Row]:
    command = ["simulate", "--json", "--profile=a100-7b", f"--workload={_trace()}", *CLIPPED]
    for slas in (MIX, ["chat"], ["documents"], ["analytics"]):
        for each in headway_json(*command, *(f"--sla={sla}" for sla in slas))["policies"]:
            fields = ("policy", "goodput_rps", "bound_rps", "ttft_p50_ms", "tpot_p99_ms", "settings")
            yield {"sla": " ".join(slas)} | {key: each[key] for key in fields}


def simulator_speed() -> Iterator[Row]:
    """One pass over the trace under the mix, at about half the bound, and one over ten times as much."""
    workload = clipped_trace()
    twin, mix = find_profile("a100-7b", None).twin, load_sla_mix(MIX).mix("chat", streaming=True)
    for policy, laps in (*((each, 1) for each in POLICIES), ("headway", 10)):
        schedule = PolicyComparison.of(twin, workload, mix, {}, laps * len(workload.replay), 0).schedule
        started_at = time.perf_counter()
        twin.simulate_engine(twin.base.changed({"policy": policy}), schedule.at_rate(5), mix)
        yield {"policy": policy, "requests": len(schedule), "seconds": time.perf_counter() - started_at}


def _job(workload: Workload) -> Job:
    return Job(TuneRequest(load_sla_mix(["chat"]), workload, repository=chat_in("fp32")), "chat")


def _rehearsed(subject):
    twin = subject.profile(_PROFILING)
    subject.activate(twin.base, _PROFILING)
    rate_rps = twin.capacity_rps(twin.base, subject.draw(200), subject.mix) / 2
    twin.record(subject.try_rate(subject.draw(round(20 * rate_rps), rate_rps), lambda: 60)[1])
    return twin


def live() -> Iterator[Row]:
    """Each policy at its own best settings, on the same requests, at the best simulated goodput."""
    with opened(_job(load_workload(_trace(), SCALED_DOWN)), _PROFILING) as subject:
        twin = _rehearsed(subject)
        comparison = PolicyComparison.of(twin, subject.job.workload, subject.mix, {}, 1500, 0)
        best = {policy: comparison.best_settings(policy) for policy in POLICIES}
        rate_rps = max(goodput_rps for _, goodput_rps in best.values())
        schedule = comparison.schedule.middle(round(rate_rps * LIVE_S)).at_rate(rate_rps)
        for policy, (settings, goodput_rps) in best.items():
            subject.activate(settings, _PROFILING)
            trial, _ = subject.try_rate(schedule, lambda: LIVE_S + 30)
            yield {
                "policy": policy,
                "simulated_goodput_rps": goodput_rps,
                "rate_rps": rate_rps,
                "requests": trial.requests,
                "attainment": trial.attainment,
                **{
                    key: trial.latencies_ms[key]
                    for key in ("ttft_p50", "ttft_p95", "tpot_p95", "longest_gap")
                },
                "cap_and_budget": (settings.max_running_requests, settings.step_token_budget),
                "core_gflops": round(machine_gflops()),
            }


def accuracy() -> Iterator[Row]:
    """At 80% of the simulated goodput. The second forecast has the step times of the run itself."""
    with opened(_job(Workload()), _PROFILING) as subject:
        twin = _rehearsed(subject)
        fixed = {key: str(getattr(twin.base, key)) for key in ("max_running_requests", "step_token_budget")}
        rate_rps = (
            0.8
            * PolicyComparison.of(twin, Workload(), subject.mix, fixed, 1000, 0)
            .run(twin.base.policy)
            .goodput_rps
        )
        schedule = subject.draw(round(rate_rps * ACCURACY_S), rate_rps)
        before = twin.simulate_engine(twin.base, schedule, subject.mix).percentiles_ms(streaming=True)
        trial, run = subject.try_rate(schedule, lambda: ACCURACY_S + 30)
        twin.steps.clear()
        twin.record(run)
        after = twin.simulate_engine(twin.base, schedule, subject.mix).percentiles_ms(streaming=True)
    for key in ("ttft_p50", "ttft_p95", "tpot_p50", "tpot_p95"):
        live_ms = trial.latencies_ms[key]
        yield {
            "figure": key,
            "rate_rps": rate_rps,
            "live_ms": live_ms,
            "forecast_over_live": before[key] / live_ms,
            "replay_over_live": after[key] / live_ms,
        }
