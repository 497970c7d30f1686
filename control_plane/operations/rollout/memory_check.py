"""Whether a replica has memory for a second copy of a model, which a load holds beside the first."""

import asyncio
import ipaddress
from pathlib import Path

from control_plane.errors import HeadwayError
from control_plane.gateway.upstreams.replica import Replica
from control_plane.machine import available_memory_bytes
from control_plane.model_contract.manifest import MANIFEST_FILE, Manifest
from control_plane.model_contract.parameters import MEMORY_HEADROOM, LlmSettings
from control_plane.triton.configs import Engine, ModelConfig, engine_of, instance_count, is_vllm, parameters
from control_plane.triton.metrics import free_memory_bytes

# A runtime's working memory, over the weights; and a Python model's own process.
_WEIGHTS_FACTOR, _PROCESS_BYTES = 1.3, 150_000_000


class NotEnoughMemory(HeadwayError):
    pass


async def require_memory(replica: Replica, configs: dict[str, ModelConfig], repository: Path | None) -> str:
    """Says what it found."""
    if any(map(is_vllm, configs.values())):
        raise NotEnoughMemory(
            "vLLM takes most of a GPU, so no second copy fits: restart the replicas with the config"
        )
    # An engine that would leave less of a GPU free lowers its cap, and keeps it so once the old copy is gone.
    has_llm = any(engine_of(config) is Engine.DECODER for config in configs.values())
    free = free_memory_bytes(await replica.metrics_page(), MEMORY_HEADROOM if has_llm else 0)
    if replica.address.host == "localhost" or ipaddress.ip_address(replica.address.host).is_loopback:
        # Triton's own figure ignores a container's limit.
        free["cpu"] = available_memory_bytes()
    needed: dict[str, int] = {}
    for model, config in configs.items():
        loaded = replica.models[model].config.instance_group if model in replica.models else ()
        # A config that names no kind is taken to stay on its device.
        placed = (group for group in (*config.instance_group, *loaded) if group.kind != group.KIND_AUTO)
        on_gpu = next((group.kind == group.KIND_GPU for group in placed), False)
        size_bytes = await replica.upstream.memory_bytes(model) if model in replica.models else 0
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
            raise NotEnoughMemory(
                f"{found[-1]}: free some, use fewer instances, or restart Triton with the config"
            )
    return "; ".join(found)


def estimated_bytes(folder: Path, config: ModelConfig, on_gpu: bool) -> int:
    versions = [path for path in folder.glob("*") if path.name.isdecimal()]
    named = [path for path in versions if int(path.name) in config.version_policy.specific.versions]
    if not (version := max(named or versions, key=lambda path: int(path.name), default=None)):
        return 0
    weights = sum(path.stat().st_size for path in version.rglob("*") if path.is_file())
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
