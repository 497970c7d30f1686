"""Every step policy on a real trace, simulated and live, and how well the simulator matches the engine."""

import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.rig import Row, chat_in, headway_json, machine_gflops
from control_plane.scheduling.steps.policies import DEFAULT_POLICY, POLICIES
from control_plane.spec.mix import load_sla_mix
from control_plane.spec.trace import TraceOptions
from control_plane.spec.workload import Workload, load_workload
from control_plane.tuning.budget import UNLIMITED, Budget
from control_plane.tuning.commands.compare_policies import PolicyComparison
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.opening import opened
from control_plane.tuning.request import TuneRequest
from control_plane.tuning.storage.profiles import find_profile
from tests.support.policy_family import RIVALS, case, settings_passing

MIX = ["chat:30", "documents:50", "analytics:20"]
CLIPPED = ["--max-prompt-tokens=3000", "--max-output-tokens=1000"]
SCALED_DOWN = TraceOptions(length_scale=0.06, max_prompt_tokens=180, max_output_tokens=60)
FAMILY_CASES = 48
LIVE_S, ACCURACY_S = 35, 90
_PROFILING = Budget("benchmark", UNLIMITED)


def trace_path() -> Path:
    if not (path := Path(os.environ.get("TRACE", ""))).is_file():
        sys.exit("this benchmark needs the Azure LLM inference trace of 2023, conversations: set TRACE=FILE")
    return path


def clipped_trace() -> Workload:
    return load_workload(trace_path(), TraceOptions(max_prompt_tokens=3000, max_output_tokens=1000))


def simulated() -> Iterator[Row]:
    command = ["simulate", "--json", "--profile=a100-7b", f"--workload={trace_path()}", *CLIPPED]
    for slas in (MIX, ["chat"], ["documents"], ["analytics"]):
        for result in headway_json(*command, *(f"--sla={sla}" for sla in slas))["policies"]:
            fields = ("policy", "goodput_rps", "bound_rps", "ttft_p50_ms", "tpot_p99_ms", "settings")
            yield {"sla": " ".join(slas)} | {key: result[key] for key in fields}


def _best_from(comparison: PolicyComparison, rate_rps: float, names: list[str]):
    best_rps, best = rate_rps, None
    for settings in settings_passing(comparison, rate_rps, names):
        if comparison.passing(settings, comparison.schedule, best_rps):
            best_rps, best = (
                max(best_rps, comparison.climb(settings, comparison.schedule, best_rps)[0]),
                settings,
            )
    return best_rps, best


def family(seeds: Iterable[int] = range(FAMILY_CASES)) -> Iterator[Row]:
    """Every policy has its best settings. A rival is named only where it reaches Headway's goodput."""
    ratios = []
    for seed in seeds:
        comparison = case(seed)
        if not (ours_rps := comparison.best_settings(DEFAULT_POLICY)[1]):
            able = [name for name in RIVALS if comparison.best_settings(name)[1]]
            ratios.append(math.inf if able else 1.0)
            yield {"case": seed, "goodput_rps": 0, "rivals_with_any": able}
            continue
        best_rps, best = _best_from(comparison, ours_rps, RIVALS)
        # Near its limit a policy passes some rates by luck, so Headway's gets the same tries as a rival.
        ours_rps = _best_from(comparison, ours_rps, [DEFAULT_POLICY])[0] if best_rps > ours_rps else ours_rps
        ratios.append(best_rps / ours_rps)
        yield {
            "case": seed,
            "goodput_rps": ours_rps,
            "rival": best and best.policy,
            "over_headway": ratios[-1],
        }
    yield {
        "cases": len(ratios),
        "a_rival_over_3%_ahead": sum(r > 1.03 for r in ratios),
        "furthest": max(ratios),
    }


def simulator_speed() -> Iterator[Row]:
    """One pass over the trace under the mix, at about half the bound, and one over ten times as much."""
    workload = clipped_trace()
    performance, mix = (
        find_profile("a100-7b", None).performance,
        load_sla_mix(MIX).mix("chat", streaming=True),
    )
    for policy, laps in (*((policy, 1) for policy in POLICIES), ("headway", 10)):
        schedule = PolicyComparison.of(
            performance, workload, mix, {}, laps * len(workload.replay), 0
        ).schedule
        started_at = time.perf_counter()
        performance.simulate_engine(performance.base.changed({"policy": policy}), schedule.at_rate(5), mix)
        yield {"policy": policy, "requests": len(schedule), "seconds": time.perf_counter() - started_at}


def _job(workload: Workload) -> Job:
    return Job(TuneRequest(load_sla_mix(["chat"]), workload, repository=chat_in("fp32")), "chat")


def _rehearsed(live_model):
    performance = live_model.profile(_PROFILING)
    live_model.activate(performance.base, _PROFILING)
    rate_rps = performance.capacity_rps(performance.base, live_model.draw(200), live_model.mix) / 2
    performance.record(live_model.try_rate(live_model.draw(round(20 * rate_rps), rate_rps), lambda: 60)[1])
    return performance


def live() -> Iterator[Row]:
    """Each policy at its own best settings, on the same requests, at the best simulated goodput."""
    with opened(_job(load_workload(trace_path(), SCALED_DOWN)), _PROFILING) as live_model:
        performance = _rehearsed(live_model)
        comparison = PolicyComparison.of(performance, live_model.job.workload, live_model.mix, {}, 1500, 0)
        best = {policy: comparison.best_settings(policy) for policy in POLICIES}
        rate_rps = max(goodput_rps for _, goodput_rps in best.values())
        schedule = comparison.schedule.middle(round(rate_rps * LIVE_S)).at_rate(rate_rps)
        for policy, (settings, goodput_rps) in best.items():
            live_model.activate(settings, _PROFILING)
            trial, _ = live_model.try_rate(schedule, lambda: LIVE_S + 30)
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
    with opened(_job(Workload()), _PROFILING) as live_model:
        performance = _rehearsed(live_model)
        fixed = {
            key: str(getattr(performance.base, key)) for key in ("max_running_requests", "step_token_budget")
        }
        rate_rps = (
            0.8
            * PolicyComparison.of(performance, Workload(), live_model.mix, fixed, 1000, 0)
            .run(performance.base.policy)
            .goodput_rps
        )
        schedule = live_model.draw(round(rate_rps * ACCURACY_S), rate_rps)
        before = performance.simulate_engine(performance.base, schedule, live_model.mix).percentiles_ms(
            streaming=True
        )
        trial, run = live_model.try_rate(schedule, lambda: ACCURACY_S + 30)
        performance.steps.clear()
        performance.record(run)
        after = performance.simulate_engine(performance.base, schedule, live_model.mix).percentiles_ms(
            streaming=True
        )
    for key in ("ttft_p50", "ttft_p95", "tpot_p50", "tpot_p95"):
        live_ms = trial.latencies_ms[key]
        yield {
            "figure": key,
            "rate_rps": rate_rps,
            "live_ms": live_ms,
            "forecast_over_live": before[key] / live_ms,
            "replay_over_live": after[key] / live_ms,
        }
