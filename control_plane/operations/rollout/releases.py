"""Makes releases, from files or from what a replica has loaded, and loads them onto a replica."""

import secrets

from control_plane.errors import BadInput, HeadwayError
from control_plane.gateway.errors import RequestError
from control_plane.gateway.upstreams.replica import Replica
from control_plane.gateway.upstreams.upstream import ModelInfo
from control_plane.model_contract.parameters import LlmSettings
from control_plane.triton.configs import (
    Engine,
    ModelConfig,
    config_text,
    copy_of,
    engine_of,
    moved_to_gateway,
    parameter,
    parameters,
    set_parameters,
)
from control_plane.triton.history import Release
from control_plane.triton.provenance import APPLIED_PARAMETER, portable, without_provenance
from control_plane.triton.server.devices import placed_like

_COMPLETED = ("instance_count", "versions", "default_model_filename")
_MAX_NAMED = 12


def new_release(name: str, info: ModelInfo, configs: dict[str, ModelConfig], version: int | None) -> Release:
    if strangers := configs.keys() - {info.name, *info.needs, parameter(configs[info.name], "encoder")}:
        raise BadInput(f"'{info.name}' does not call '{min(strangers)}': apply that model's config by itself")
    identity, texts = secrets.token_hex(4), {}
    for model in sorted(configs, key=lambda name: name == info.name):
        if not configs[model].ByteSize():
            raise BadInput(f"the config for '{model}' is empty")
        config = copy_of(moved_to_gateway(configs[model]))
        if config.name not in ("", model):
            raise BadInput(
                f"the config for '{model}' has the name '{config.name[:100]}': is it another model's?"
            )
        if engine_of(config) is Engine.DECODER:
            LlmSettings.read(parameters(config))
        if version and model == info.name:
            _pin(config, [str(version)])
        set_parameters(config, **{APPLIED_PARAMETER: identity})
        texts[model] = config_text(config)
    return Release(name, texts, identity)


async def as_loaded(replica: Replica, name: str, models: list[str]) -> Release:
    """With its versions pinned, so that going back to it cannot pick up a newer one."""
    configs = {}
    for model in models:
        info = await replica.upstream.describe(model)
        _pin(config := copy_of(info.config), info.versions)
        configs[model] = config_text(config)
    return Release(name, configs, parameter(config, APPLIED_PARAMETER))


async def with_versions_of(replica: Replica, release: Release) -> Release:
    """The other replicas get exactly the versions that were tried."""
    configs = release.parsed()
    for model, config in configs.items():
        _pin(config, (await replica.upstream.describe(model)).versions)
    return Release(
        release.name, {model: config_text(config) for model, config in configs.items()}, release.identity
    )


def has_other_versions(release: Release, pinned: Release) -> bool:
    earlier = pinned.parsed()
    return any(
        config.version_policy.HasField("specific") and config.version_policy != earlier[model].version_policy
        for model, config in release.parsed().items()
    )


def changed_settings(before: Release, after: Release) -> str:
    earlier, changes = before.parsed(), list[str]()
    for model, config in after.parsed().items():
        old, new = _settings(earlier.get(model, config)), _settings(config)
        # A config that leaves these out has them filled in by Triton.
        keys = [key for key in {**old, **new} if key in new or key not in _COMPLETED]
        prefix = f"{model}'s " if len(after.configs) > 1 else ""
        changes += (
            f"{prefix}{key} from {old.get(key, 'none')} to {new.get(key, 'none')}"
            for key in keys
            if old.get(key) != new.get(key)
        )
    return ", ".join(changes[:_MAX_NAMED]) + f", and {len(changes) - _MAX_NAMED} more" * (
        len(changes) > _MAX_NAMED
    )


def _settings(config: ModelConfig) -> dict[str, str]:
    """Those that people tune, by the names that a tune gives them."""
    batching, settings = config.dynamic_batching, dict[str, object]()
    settings["max_batch_size"] = config.max_batch_size
    if config.HasField("dynamic_batching"):
        settings["preferred_batch_size"] = list(batching.preferred_batch_size) or [config.max_batch_size]
        settings["max_queue_delay_microseconds"] = batching.max_queue_delay_microseconds
        settings["priority_levels"] = batching.priority_levels
    if config.instance_group:
        settings["instance_count"] = sum(group.count or 1 for group in config.instance_group)
    if config.version_policy.HasField("specific"):
        settings["versions"] = list(config.version_policy.specific.versions)
    if config.default_model_filename:
        settings["default_model_filename"] = config.default_model_filename
    settings |= sorted(parameters(without_provenance(config)).items())
    return {key[:60]: str(value)[:60] for key, value in settings.items()}


def is_loaded(info: ModelInfo, release: Release) -> bool:
    if parameter(info.config, APPLIED_PARAMETER) != release.identity:
        return False
    wanted, loaded = portable(release.parsed()[info.name]), portable(info.config)
    same_versions = sorted(map(int, info.versions)) == sorted(wanted.version_policy.specific.versions)
    for config in (wanted, loaded):
        config.ClearField("version_policy")
    # Triton completes a config, so one that was written by hand is known by its identity alone.
    return same_versions and (bool(release.identity) or wanted == loaded)


async def load(replica: Replica, release: Release, timeout_s: float) -> None:
    for model, config in release.parsed().items():
        try:
            await replica.upstream.load(model, as_placed_on(replica, model, config), timeout_s)
        except RequestError as error:
            raise HeadwayError(f"'{model}' failed to load on {replica.name}: {error}") from None
        replica.forget_hang(model)


def as_placed_on(replica: Replica, model: str, config: ModelConfig) -> ModelConfig:
    """One of Headway's own models whose config names no kind stays on the device where it is."""
    encoders = {parameter(info.config, "encoder") for info in replica.models.values()}
    if model in replica.models and (engine_of(config) or model in encoders):
        return placed_like(config, replica.models[model].config)
    return config


def _pin(config: ModelConfig, versions: list[str] | tuple[str, ...]) -> None:
    config.ClearField("version_policy")
    config.version_policy.specific.versions[:] = map(int, versions)
