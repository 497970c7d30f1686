"""Reads batch settings from configs and writes them back. A field that is not tuned is not touched."""

from dataclasses import replace

from tritonclient.grpc import model_config_pb2

from control_plane.spec.mix import Mix
from control_plane.triton.configs import (
    BURST_SAFE_PARAMETER,
    ModelConfig,
    copy_of,
    follows_classes,
    instance_count,
    parameter,
    set_parameters,
)
from control_plane.tuning.kinds.batcher.settings import BatchSettings, Layout, StageSettings
from control_plane.tuning.live.parts import Configs, Parts

# By backend, the parameter that bounds one instance's threads.
_THREAD_PARAMETERS = {
    "onnxruntime": "intra_op_thread_count",
    "pytorch": "INTRA_OP_THREAD_COUNT",
    "openvino": "INFERENCE_NUM_THREADS",
    "tensorflow": "TF_NUM_INTRA_THREADS",
}
_Group = model_config_pb2.ModelInstanceGroup


def read_settings(parts: Parts, tuned: Configs | None = None) -> BatchSettings:
    configs = {**parts.served, **(tuned or {})}
    top = configs[parts.model]
    settings = BatchSettings(
        tuple(_read_stage(parts, name, configs) for name in parts.stages),
        top.dynamic_batching.priority_levels if follows_classes(top) else 0,
    )
    stated = parameter(top, "max_in_flight")
    differs = stated.isdecimal() and int(stated) != settings.in_flight
    return replace(settings, own_in_flight=int(stated)) if differs else settings


def configs_with(parts: Parts, settings: BatchSettings, mix: Mix) -> Configs:
    configs = {name: copy_of(config) for name, config in parts.written.items()}
    existing = read_settings(parts)
    for stage, before in zip(settings.stages, existing.stages, strict=True):
        if replace(stage, layout=before.layout) != before:
            _write_batching(configs[stage.model], stage)
        encoder = parts.encoder_of(stage.model)
        for name in filter(None, (encoder, stage.model)):
            _write_instances(parts, configs[name], name, stage.layout.instances)
            if stage.layout.threads != before.layout.threads:
                set_parameters(configs[name], **{stage.thread_parameter: stage.layout.threads})
    top = configs[parts.model]
    if settings.priority_levels != existing.priority_levels:
        _write_levels(top, settings.priority_levels, mix)
    # Otherwise the gateway arrives at the same limit. A decoupled model queues inside itself.
    if settings != existing and (settings.own_in_flight or not parts.streams):
        set_parameters(top, max_in_flight=settings.in_flight)
    return configs


def _read_stage(parts: Parts, name: str, configs: Configs) -> StageSettings:
    config, computing = configs[name], configs[parts.encoder_of(name) or name]
    backend = parts.served[parts.encoder_of(name) or name].backend
    known = (key for key in _THREAD_PARAMETERS.values() if parameter(computing, key))
    key = "" if parts.on_gpu(name) else _THREAD_PARAMETERS.get(backend) or next(known, "")
    threads = parameter(computing, key).strip()
    stateful = config.HasField("sequence_batching")
    return StageSettings(
        name,
        Layout(_instances(parts, config, name), int(threads) if threads.isdecimal() else 0),
        key,
        config.max_batch_size,
        config.max_batch_size > 0 and (stateful or config.HasField("dynamic_batching")),
        tuple(sorted(config.dynamic_batching.preferred_batch_size)),
        config.dynamic_batching.max_queue_delay_microseconds,
        stateful,
    )


def _instances(parts: Parts, config: ModelConfig, name: str) -> int:
    if not config.instance_group:
        return instance_count(parts.served[name])
    is_listed = any(group.gpus for group in config.instance_group)
    return instance_count(config) * (1 if is_listed else parts.gpus_of(name))


def _write_instances(parts: Parts, config: ModelConfig, name: str, instances: int) -> None:
    if instances == instance_count(parts.served[name]):
        return
    if not config.instance_group:
        # Of the kind that Triton chose, so that a model on a GPU stays there.
        kinds = [group.kind for group in parts.served[name].instance_group]
        config.instance_group.add(kind=next(iter(kinds), _Group.KIND_AUTO))
    each, extra = divmod(-(-instances // parts.gpus_of(name)), len(config.instance_group))
    for index, group in enumerate(config.instance_group):
        group.count = max(1, each + (index < extra))


def _write_batching(config: ModelConfig, stage: StageSettings) -> None:
    config.max_batch_size = stage.max_rows
    if not stage.batches:
        config.ClearField("dynamic_batching")
        return
    config.dynamic_batching.SetInParent()
    config.dynamic_batching.preferred_batch_size[:] = stage.preferred_rows
    config.dynamic_batching.max_queue_delay_microseconds = stage.delay_us


def _write_levels(config: ModelConfig, levels: int, mix: Mix) -> None:
    batching = config.dynamic_batching
    batching.priority_levels = batching.default_priority_level = levels
    batching.ClearField("priority_queue_policy")
    config.parameters.pop(BURST_SAFE_PARAMETER, None)
    if not levels:
        return
    set_parameters(config, **{BURST_SAFE_PARAMETER: "true"})
    for each in mix.classes:
        if each.targets.attainment and each.targets.latency_s and each.priority <= levels:
            # A request that has already missed goes behind those that can still make it.
            policy = batching.priority_queue_policy[each.priority]
            policy.timeout_action = policy.DELAY
            timeout_us = round(each.targets.latency_s * 1e6)
            policy.default_timeout_microseconds = max(policy.default_timeout_microseconds, timeout_us)
