"""Reads batch settings from configs and writes them back. A field that is not tuned is not touched."""

from dataclasses import dataclass, replace

from tritonclient.grpc import model_config_pb2

from control_plane.spec.mix import Mix
from control_plane.triton.configs import ModelConfig, copy_of, instance_count, parameter, set_parameters
from control_plane.triton.queue_policy import BURST_SAFE_PARAMETER, follows_classes
from control_plane.tuning.kinds.batcher.settings import BatchSettings, Layout, StageSettings

Configs = dict[str, ModelConfig]
# By backend, the parameter that bounds one instance's threads.
_THREAD_PARAMETERS = {
    "onnxruntime": "intra_op_thread_count",
    "pytorch": "INTRA_OP_THREAD_COUNT",
    "openvino": "INFERENCE_NUM_THREADS",
    "tensorflow": "TF_NUM_INTRA_THREADS",
}
_Group = model_config_pb2.ModelInstanceGroup


@dataclass(frozen=True)
class Parts:
    """The models behind one name, each after those that it calls."""

    written: Configs  # what tuned configs start from
    served: Configs  # as Triton completed them

    @property
    def model(self) -> str:
        return next(reversed(self.written))

    @property
    def stages(self) -> list[str]:
        """Those with a queue that matters. An encoder gets one call from each instance of its text model."""
        encoders = set(map(self.encoder_of, self.written))
        return [
            name
            for name, config in self.served.items()
            if not config.HasField("ensemble_scheduling") and name not in encoders
        ]

    @property
    def is_ensemble(self) -> bool:
        return bool(self.served[self.model].HasField("ensemble_scheduling"))

    @property
    def streams(self) -> bool:
        return any(config.model_transaction_policy.decoupled for config in self.served.values())

    @property
    def stateful(self) -> bool:
        return any(config.HasField("sequence_batching") for config in self.served.values())

    def encoder_of(self, model: str) -> str | None:
        encoder = parameter(self.served[model], "encoder")
        return encoder if encoder in self.served else None

    def on_gpu(self, stage: str) -> bool:
        return any(
            each.kind == _Group.KIND_GPU
            for each in self.served[self.encoder_of(stage) or stage].instance_group
        )

    def read(self, tuned: Configs | None = None) -> BatchSettings:
        configs = {**self.served, **(tuned or {})}
        top = configs[self.model]
        settings = BatchSettings(
            tuple(self._read_stage(name, configs) for name in self.stages),
            top.dynamic_batching.priority_levels if follows_classes(top) else 0,
        )
        stated = parameter(top, "max_in_flight")
        differs = stated.isdecimal() and int(stated) != settings.in_flight
        return replace(settings, own_in_flight=int(stated)) if differs else settings

    def configs(self, settings: BatchSettings, mix: Mix) -> Configs:
        configs = {name: copy_of(config) for name, config in self.written.items()}
        existing = self.read()
        for stage, before in zip(settings.stages, existing.stages, strict=True):
            if replace(stage, layout=before.layout) != before:
                _write_batching(configs[stage.model], stage)
            encoder = self.encoder_of(stage.model)
            for name in filter(None, (encoder, stage.model)):
                self._write_instances(configs[name], name, stage.layout.instances)
                if stage.layout.threads != before.layout.threads:
                    set_parameters(configs[name], **{stage.thread_parameter: stage.layout.threads})
        top = configs[self.model]
        if settings.priority_levels != existing.priority_levels:
            _write_levels(top, settings.priority_levels, mix)
        # Otherwise the gateway arrives at the same limit. A decoupled model queues inside itself.
        if settings != existing and (settings.own_in_flight or not self.streams):
            set_parameters(top, max_in_flight=settings.in_flight)
        return configs

    def _read_stage(self, name: str, configs: Configs) -> StageSettings:
        config, computing = configs[name], configs[self.encoder_of(name) or name]
        backend = self.served[self.encoder_of(name) or name].backend
        known = (key for key in _THREAD_PARAMETERS.values() if parameter(computing, key))
        key = "" if self.on_gpu(name) else _THREAD_PARAMETERS.get(backend) or next(known, "")
        threads = parameter(computing, key).strip()
        stateful = config.HasField("sequence_batching")
        return StageSettings(
            name,
            Layout(
                self._instances(config, name),
                int(threads) if threads.isdecimal() else 0,
            ),
            key,
            config.max_batch_size,
            config.max_batch_size > 0 and (stateful or config.HasField("dynamic_batching")),
            tuple(sorted(config.dynamic_batching.preferred_batch_size)),
            config.dynamic_batching.max_queue_delay_microseconds,
            stateful,
        )

    def gpus_of(self, name: str) -> int:
        """That each of its groups has its count on."""
        return max([1, *(len(group.gpus) for group in self.served[name].instance_group)])

    def _instances(self, config: ModelConfig, name: str) -> int:
        if not config.instance_group:
            return instance_count(self.served[name])
        is_listed = any(group.gpus for group in config.instance_group)
        return instance_count(config) * (1 if is_listed else self.gpus_of(name))

    def _write_instances(self, config: ModelConfig, name: str, instances: int) -> None:
        if instances == instance_count(self.served[name]):
            return
        if not config.instance_group:
            # Of the kind that Triton chose, so that a model on a GPU stays there.
            kinds = [group.kind for group in self.served[name].instance_group]
            config.instance_group.add(kind=next(iter(kinds), _Group.KIND_AUTO))
        each, extra = divmod(-(-instances // self.gpus_of(name)), len(config.instance_group))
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
