"""The parts of a `Status`, from what the gateway has at hand."""

import contextlib
import time
from typing import Any

from control_plane.api.job import Job
from control_plane.gateway.catalog import Model
from control_plane.spec.sla import Sla
from control_plane.triton.configs import parameter


def model_status(model: Model) -> dict[str, Any]:
    gate, config = model.turnstile.gate, model.info.config
    goodput_rps = None
    with contextlib.suppress(ValueError):
        goodput_rps = float(parameter(config, "tuned_goodput_rps"))
    return {
        "name": model.info.name,
        "ready": model.loaded,
        "max_in_flight": min(gate.capacity.limit_rows, 2**64 - 1),
        "in_flight": gate.rows_in_flight,
        "queued": gate.queued,
        "tuned_sla": parameter(config, "tuned_sla"),
        "tuned_goodput_rps": goodput_rps,
    }


def class_status(sla: Sla, default: Sla) -> dict[str, Any]:
    targets_s = {"ttft": sla.ttft, "tpot": sla.tpot, "latency": sla.latency}
    return {
        "name": sla.name,
        "priority": sla.priority,
        "is_default": sla is default,
        "attainment": sla.attainment,
        "targets_s": {name: target_s for name, target_s in targets_s.items() if target_s},
    }


def job_status(job: Job) -> dict[str, Any]:
    return {
        "method": job.task.method,
        "models": job.task.models,
        "running_s": time.monotonic() - job.started_at,
        "progress": job.progress,
        "stopping": job.stopped is not None,
    }
