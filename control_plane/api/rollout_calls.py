"""Apply and Rollback: from a request to a rollout, which goes on to its end without its caller."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from typing import Any

from control_plane.api.schema import Message, write_response
from control_plane.errors import BadInput, parse_option
from control_plane.gateway.frontends.grpc import Context
from control_plane.gateway.upstreams.upstream import ModelInfo
from control_plane.operations.operations import Operations
from control_plane.operations.rollout.releases import new_release
from control_plane.spec.names import checked_name
from control_plane.spec.units import parse_duration_s
from control_plane.triton.configs import MAX_CONFIG_BYTES, parse_config
from control_plane.triton.history import Entry, Release
from control_plane.triton.repository import Repository

MAX_PROBATION_S = 3600
Say = Callable[[str], None]
_running: set[asyncio.Task[Entry]] = set()


async def apply(operations: Operations, info: ModelInfo, request: Message, context: Context) -> None:
    release = await _release(operations, info, request)
    written = request.probation
    probation_s = parse_option("probation", parse_duration_s, written) if written else None
    if probation_s is not None and not 0 < probation_s <= MAX_PROBATION_S:
        raise BadInput("probation: must be more than zero, and at most 1h")
    await _relay(
        "Apply", context, lambda say: operations.rollouts.apply(info.name, release, probation_s, say)
    )


async def rollback(operations: Operations, info: ModelInfo, request: Message, context: Context) -> None:
    await _relay("Rollback", context, lambda say: operations.rollouts.roll_back(info.name, say))


async def _release(operations: Operations, info: ModelInfo, request: Message) -> Release:
    model = info.name
    if request.recommended:
        if request.config_name or request.configs or request.version:
            raise BadInput("the recommended config takes no other config or version")
        if model not in operations.history.recommended:
            raise BadInput(f"nothing is recommended for '{model}'")
        return operations.history.recommended[model]
    name = parse_option("config_name", checked_name, request.config_name) if request.config_name else ""
    if request.configs:
        if model not in request.configs:
            raise BadInput(f"configs: has none for '{model}'")
        if sum(map(len, request.configs.values())) > MAX_CONFIG_BYTES:
            raise BadInput("configs: they are larger than the limit of 1 MB")
        configs = {
            key: parse_config(text, f"the config of '{key[:100]}'") for key, text in request.configs.items()
        }
    elif name:
        configs = await asyncio.to_thread(Repository(operations.started.results).tuned_configs, model, name)
    elif request.version:
        configs = {model: info.config}
    else:
        raise BadInput("say what to apply: a config, a version, or the recommended config")
    words = [
        name or ("a config" if request.configs else ""),
        f"version {request.version}" if request.version else "",
    ]
    return new_release(", ".join(filter(None, words)), info, configs, request.version)


async def _relay(method: str, context: Context, start: Callable[[Say], Coroutine[Any, Any, Entry]]) -> None:
    lines: asyncio.Queue[str | None] = asyncio.Queue()
    _running.add(rollout := asyncio.create_task(start(lines.put_nowait)))
    rollout.add_done_callback(_running.discard)
    rollout.add_done_callback(lambda _: lines.put_nowait(None))
    while line := await lines.get():
        await context.write(write_response(method, {"progress": line}))
    await context.write(write_response(method, {"result": asdict(rollout.result())}))
