"""What a gateway is serving and doing, in the fields of the control plane's `Status`."""

import asyncio
import importlib.metadata
import time
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from control_plane.gateway.batches.planning import expected_ends
from control_plane.gateway.batches.store import StorageError, Store
from control_plane.gateway.gateway import Gateway
from control_plane.gateway.models.model import Model
from control_plane.gateway.upstreams.replica import Replica
from control_plane.operations.operations import Operations
from control_plane.spec.gateway import GatewayFile
from control_plane.spec.sla import Sla
from control_plane.triton.configs import parameter
from control_plane.triton.provenance import tuned_goodput_rps

_VERSION = importlib.metadata.version("headway")
_MAX_BATCHES = 100
Json = dict[str, Any]


async def status_of(gateway: Gateway, operations: Operations, max_changes: int) -> Json:
    await gateway.peers.sync()
    config, sharing, rollout = gateway.settings.config, gateway.sharing, operations.rollouts.current
    return {
        "version": _VERSION,
        "ready": await gateway.is_ready(),
        "models": [_model(gateway, operations, model) for model in gateway.catalog.models.values()],
        "classes": [_class(sla, config.default_class) for sla in config.classes.values()],
        "config_name": operations.started.config_name,
        "open_requests": gateway.pipeline.open_requests,
        "replicas": [_replica(replica, config.file) for replica in gateway.fleet.replicas],
        "replicas_needed": operations.sampler.replicas_needed,
        "feedback": operations.controller.is_on,
        "rollout": rollout and {"model": rollout.model, "name": rollout.name, "progress": rollout.progress},
        "changes": [asdict(entry) for entry in reversed(operations.history.entries[-max_changes:])],
        "redis_up": sharing.is_up if sharing else None,
        "settings_error": gateway.settings.error,
        "restarts": gateway.restarts,
        "last_restart": gateway.last_restart,
        "history_error": operations.history.error,
        **await _batches(gateway),
    }


async def _batches(gateway: Gateway) -> Json:
    try:
        batches = await asyncio.to_thread(Store(gateway.state).open_batches)
    except StorageError as error:
        return {"batches": [], "batches_error": str(error)}
    ends_at = expected_ends(batches, time.time())
    shown = {"id", "tenant", "model", "status", "total", "completed", "failed", "is_raised", "trouble"}
    listed = [
        {name: getattr(batch, name) for name in sorted(shown)}
        | {"expires_at": _instant(batch.expires_at), "expected_end": _instant(ends_at.get(batch.id))}
        for batch in batches[:_MAX_BATCHES]
    ]
    return {"batches": listed, "batches_error": ""}


def _instant(at: float | None) -> str:
    return "" if at is None else datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds")


def _model(gateway: Gateway, operations: Operations, model: Model) -> Json:
    name, config, history = model.info.name, model.info.config, operations.history
    latest = operations.sampler.samples[-1]["models"].get(name) if operations.sampler.samples else None
    classes = latest["classes"] if latest else {}
    return {
        "name": name,
        "ready": model.loaded and not gateway.catalog.is_out_of_order(name),
        "trouble": "it has hung" if gateway.catalog.has_hung(name) else model.codec_trouble,
        "max_in_flight": min(model.limit_rows, 2**64 - 1),
        "in_flight": model.rows_in_flight,
        "queued": model.queued,
        "tuned_sla": parameter(config, "tuned_sla"),
        "tuned_goodput_rps": tuned_goodput_rps(config),
        "versions": list(model.info.versions),
        "applied": history.active[name].name if name in history.active else "",
        "recommended": history.recommended[name].name if name in history.recommended else "",
        "adjusted": model.adjusted,
        "attainment": {sla: e["attainment"] for sla, e in classes.items() if e["attainment"] is not None},
    }


def _class(sla: Sla, default: Sla) -> Json:
    targets_s = {"ttft": sla.ttft, "tpot": sla.tpot, "latency": sla.latency}
    return {
        "name": sla.name,
        "priority": sla.priority,
        "is_default": sla is default,
        "attainment": sla.attainment,
        "targets_s": {name: target_s for name, target_s in targets_s.items() if target_s},
    }


def _replica(replica: Replica, file: GatewayFile) -> Json:
    reservation = file.reserved[replica.pool - 1] if replica.pool else None
    troubles = [f"{model} has hung" for model in replica.models if replica.has_hung(model)]
    troubles += ["its name no longer resolves to it"] * replica.is_leaving
    return {
        "address": replica.name,
        "up": replica.is_up,
        "trouble": replica.trouble or "; ".join(filter(None, [*troubles, replica.metrics_trouble])),
        "models": list(replica.models),
        "in_flight": sum(load.rows for load in replica.loads.values()),
        "reserved_for": [*(reservation.slas or ()), *(reservation.tenants or ())] if reservation else [],
    }
