"""Whether a replica has memory for a second copy of a model, which a load holds beside the first."""

import asyncio
import ipaddress
from pathlib import Path

from control_plane.errors import HeadwayError
from control_plane.gateway.telemetry.metrics import page_of
from control_plane.gateway.upstreams.replica import Replica
from control_plane.machine import available_memory_bytes
from control_plane.model_contract.manifest import MANIFEST_FILE, Manifest
from control_plane.model_contract.parameters import MEMORY_HEADROOM, LlmSettings
from control_plane.triton.configs import Engine, ModelConfig, engine_of, instance_count, is_vllm, parameters
from control_plane.triton.metrics import free_memory_bytes

# A runtime's working memory, over the weights; and a Python model's own process.
_WEIGHTS_FACTOR, _PROCESS_BYTES = 1.3, 150_000_000


class NoRoom(HeadwayError):
    pass


async def require_room(replica: Replica, configs: dict[str, ModelConfig], repository: Path | None) -> str:
    """Says what it found."""
    if any(map(is_vllm, configs.values())):
        raise NoRoom("vLLM takes most of a GPU, so no second copy fits: restart the replicas with the config")
    # An engine that would leave less of a GPU free lowers its cap, and keeps it so once the old copy is gone.
    has_decoder = any(engine_of(each) is Engine.DECODER for each in configs.values())
    free = free_memory_bytes(await page_of(replica), MEMORY_HEADROOM if has_decoder else 0)
    if replica.address.host == "localhost" or ipaddress.ip_address(replica.address.host).is_loopback:
        # Triton's own figure ignores a container's limit.
        free["cpu"] = available_memory_bytes()
    needed: dict[str, int] = {}
    for model, config in configs.items():
        # A config that names no kind is taken to stay on its device.
        groups = [
            *config.instance_group,
            *(replica.models[model].config.instance_group if model in replica.models else ()),
        ]
        on_gpu = next((each.kind == each.KIND_GPU for each in groups if each.kind != each.KIND_AUTO), False)
        size_bytes = await _reported_bytes(replica, model)
        if not size_bytes and repository:
            size_bytes = await asyncio.to_thread(estimated_bytes, repository / model, config, on_gpu)
        if not size_bytes:
            return f"memory was not checked: the size of '{model}' is unknown without --repository"
        kind = "gpu" if on_gpu else "cpu"
        needed[kind] = needed.get(kind, 0) + size_bytes
    found = []
    for kind, size_bytes in needed.items():
        if kind not in free:
            return "memory was not checked: what is free is unknown without --triton-metrics"
        found.append(
            f"a second copy needs about {size_bytes / 1e6:,.0f} MB of {kind.upper()} memory, "
            f"and {replica.name} has {free[kind] / 1e6:,.0f} MB free"
        )
        if size_bytes > free[kind]:
            raise NoRoom(f"{found[-1]}: free some, use fewer instances, or restart Triton with the config")
    return "; ".join(found)


async def _reported_bytes(replica: Replica, model: str) -> int:
    """Only some backends report it, and only of a GPU."""
    if model not in replica.models:
        return 0
    statistics = (await replica.upstream.ask("ModelStatistics", name=model)).model_stats
    return max((each.byte_size for version in statistics for each in version.memory_usage), default=0)


def estimated_bytes(folder: Path, config: ModelConfig, on_gpu: bool) -> int:
    versions = [each for each in folder.glob("*") if each.name.isdecimal()]
    named = [each for each in versions if int(each.name) in config.version_policy.specific.versions]
    if not (version := max(named or versions, key=lambda each: int(each.name), default=None)):
        return 0
    weights = sum(each.stat().st_size for each in version.rglob("*") if each.is_file())
    size_bytes = round(_WEIGHTS_FACTOR * weights) + _PROCESS_BYTES
    if engine_of(config) is Engine.DECODER and (version / MANIFEST_FILE).exists():
        settings, manifest = LlmSettings.read(parameters(config)), Manifest.read(version)
        shape = manifest.decoder
        if shape and on_gpu:
            size_bytes += settings.gpu_pool_bytes(
                shape, min(settings.max_context_tokens, manifest.max_tokens)
            )
        # On the CPU, an automatic KV cache fits itself to what is left.
        elif shape and settings.kv_cache_size != "auto":
            size_bytes += settings.wanted_kv_tokens(shape, 0) * shape.kv_bytes_per_token
    return size_bytes * instance_count(config)
