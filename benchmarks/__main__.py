"""Runs every benchmark, or those named: `make bench ARGS="throughput ceiling"`. Options are for `tuner`."""

import itertools
import json
import os
import sys
import time
from functools import partial

os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from benchmarks import (
    any_model,
    applications,
    ceiling,
    chaos,
    clients,
    feedback,
    fleet,
    goodput,
    kv_cache,
    neighbours,
    overhead,
    policies,
    promise,
    routing,
    shaping,
    soak,
    step,
    throughput,
)
from benchmarks.rig import LARGER_LLM, RESULTS
from benchmarks.tuner import command as tuner
from benchmarks.vllm import front, scheduler
from control_plane.machine import describe_hardware

BENCHMARKS = {
    "tune": promise.tune,
    **{f"promise-{model}": partial(promise.promise, model) for model in ("chat", "embed")},
    **{f"flood-{model}": partial(shaping.flood, model) for model in ("chat", "embed")},
    "overload": shaping.overload,
    "fairness": shaping.fairness,
    "step": step.step,
    "step-beside-busy": step.beside_busy,
    "throughput": throughput.throughput,
    "throughput-larger": partial(throughput.throughput, LARGER_LLM),
    "llm-memory": throughput.memory,
    "perplexity": throughput.perplexity,
    "perplexity-larger": partial(throughput.perplexity, LARGER_LLM),
    "goodput": goodput.goodput,
    "constrained": applications.constrained,
    "batch-alone": applications.batch_alone,
    "batch-beside-chat": applications.batch_beside_chat,
    "batch-memory": applications.batch_memory,
    "clients": clients.clients,
    "prefix": kv_cache.prefix,
    "soak": kv_cache.soak,
    "policies-simulated": policies.simulated,
    "policies-family": policies.family,
    "policies-live": policies.live,
    "simulator-speed": policies.simulator_speed,
    "simulator-accuracy": policies.accuracy,
    "longer-prompts": feedback.longer_prompts,
    "stolen-core": feedback.stolen_core,
    "steady": feedback.steady,
    "across-models": feedback.across_models,
    "replicas": fleet.replicas,
    "failover": fleet.failover,
    "rollouts": fleet.rollouts,
    "shared-quota": fleet.shared_quota,
    "routing": routing.routing,
    "fleet-soak": soak.fleet_soak,
    "chaos": chaos.chaos,
    "ceiling": ceiling.ceiling,
    "large-json": neighbours.large_json,
    "workers": neighbours.workers,
    "scaling": overhead.scaling,
    "stall": overhead.stall,
    **{name: partial(any_model.compare, name) for name in any_model.CASES},
    "vllm-flood": front.flood,
    "vllm-overhead": front.overhead,
    "vllm-failover": front.failover,
    "vllm-scheduler": scheduler.live,
    "vllm-scheduler-simulated": scheduler.simulated,
    "tuner": tuner.run,
}


def main(arguments: list[str]) -> None:
    names = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    options = arguments[len(names) :]
    if options and "tuner" not in names:
        sys.exit(f"only tuner takes options, and they go last: tuner {options[0]}")
    benchmarks = BENCHMARKS | {"tuner": partial(tuner.run, tuner.read_options(options))}
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"unknown benchmark {min(unknown)}: use any of {', '.join(BENCHMARKS)}")
    RESULTS.mkdir(exist_ok=True)
    print(describe_hardware())
    for name in names or BENCHMARKS:
        print(f"\n== {name}", flush=True)
        started_at, rows = time.monotonic(), []
        for row in benchmarks[name]():
            rows.append(
                {
                    key: float(f"{value:.4g}") if isinstance(value, float) else value
                    for key, value in row.items()
                }
            )
            print("  ".join(f"{key}={value}" for key, value in rows[-1].items()), flush=True)
        document = {
            "schema": 1,
            "hardware": describe_hardware(),
            "seconds": round(time.monotonic() - started_at),
            "rows": rows,
        }
        (RESULTS / f"{name}.json").write_text(json.dumps(document, indent=2) + "\n")


main(sys.argv[1:])
