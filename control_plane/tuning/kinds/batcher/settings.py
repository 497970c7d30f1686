"""The settings of a model under Triton's own schedulers, or of an ensemble's members, and their configs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from tritonclient.grpc import model_config_pb2

from control_plane.errors import BadInput
from control_plane.model_contract.parameters import whole_number
from control_plane.scheduling.admission.queue import batcher_in_flight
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
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.result import Described
from control_plane.tuning.settings import unknown_setting

MAX_ROWS = 65_536
MAX_INSTANCES = 256
_LEVELS = "priority_levels"
_IN_FLIGHT = "max_in_flight"
# By backend, the parameter that bounds one instance's threads.
_THREAD_PARAMETERS = {
    "onnxruntime": "intra_op_thread_count",
    "pytorch": "INTRA_OP_THREAD_COUNT",
    "openvino": "INFERENCE_NUM_THREADS",
    "tensorflow": "TF_NUM_INTRA_THREADS",
}
_Group = model_config_pb2.ModelInstanceGroup


@dataclass(frozen=True)
class Layout:
    instances: int
    threads: int  # for each instance; 0 leaves it to the backend


@dataclass(frozen=True)
class StageSettings:
    model: str
    layout: Layout
    thread_parameter: str  # empty for a backend without one
    max_rows: int
    batches: bool  # whether Triton joins requests
    preferred_rows: tuple[int, ...] = ()
    delay_us: int = 0
    stateful: bool = False

    @property
    def rows(self) -> int:
        """Of a full batch."""
        return max(self.preferred_rows, default=self.max_rows) if self.batches else 1

    @property
    def has_batcher_settings(self) -> bool:
        return self.max_rows > 0 and not self.stateful

    def batching(self, preferred_rows: tuple[int, ...], delay_us: int, max_rows: int) -> Self:
        return replace(
            self, batches=True, preferred_rows=preferred_rows, delay_us=delay_us, max_rows=max_rows
        )

    def describe(self) -> Described:
        described: Described = {"max_batch_size": self.max_rows}
        if self.batches and self.has_batcher_settings:
            described["preferred_batch_size"] = list(self.preferred_rows or [self.max_rows])
            described["max_queue_delay_microseconds"] = self.delay_us
        described["instance_count"] = self.layout.instances
        if self.layout.threads:
            described[self.thread_parameter] = self.layout.threads
        return described

    def names(self) -> list[str]:
        batcher = ["max_batch_size", "preferred_batch_size", "max_queue_delay_microseconds"]
        return [
            *batcher * self.has_batcher_settings,
            "instance_count",
            *filter(None, [self.thread_parameter]),
        ]

    def changed(self, values: dict[str, str], *, is_whole: bool) -> Self:
        """A batch size alone asks for a batcher, unless it is part of a whole description that has none."""
        layout = Layout(
            whole_number(values, "instance_count", self.layout.instances, 1, MAX_INSTANCES),
            whole_number(values, self.thread_parameter or "threads", self.layout.threads, 0, 1024),
        )
        if not values.keys() - {"instance_count", self.thread_parameter}:
            return replace(self, layout=layout)
        max_rows = whole_number(values, "max_batch_size", self.max_rows, 1, MAX_ROWS)
        if is_whole and not self.batches and values.keys() <= {*self.describe(), self.thread_parameter}:
            return replace(self, layout=layout, max_rows=max_rows)
        preferred = [rows for rows in self.preferred_rows if rows <= max_rows]
        if written := values.get(key := "preferred_batch_size"):
            # As 4+8, or as a result prints it.
            sizes = re.split("[+,]", written.strip().removeprefix("[").removesuffix("]"))
            preferred = [whole_number({key: size}, key, 1, 1, max_rows) for size in sizes]
        delay_us = whole_number(values, "max_queue_delay_microseconds", self.delay_us, 0, 3_600_000_000)
        return replace(self, layout=layout).batching(tuple(sorted(set(preferred))), delay_us, max_rows)


@dataclass(frozen=True)
class BatchSettings:
    stages: tuple[StageSettings, ...]  # in the order that a request meets them
    priority_levels: int = 0  # Headway's own, which follow the classes
    own_in_flight: int = 0  # in place of the derived limit

    @property
    def layouts(self) -> tuple[Layout, ...]:
        return tuple(stage.layout for stage in self.stages)

    @property
    def in_flight(self) -> int:
        widest = max(stage.layout.instances * stage.rows for stage in self.stages)
        return self.own_in_flight or batcher_in_flight(widest) * len(self.stages)

    def with_layouts(self, layouts: tuple[Layout, ...]) -> "BatchSettings":
        pairs = zip(self.stages, layouts, strict=True)
        return BatchSettings(tuple(replace(stage, layout=layout) for stage, layout in pairs))

    def describe(self) -> Described:
        described = {
            self._prefix(stage) + name: value
            for stage in self.stages
            for name, value in stage.describe().items()
        }
        if self.priority_levels:
            described[_LEVELS] = self.priority_levels
        return {**described, _IN_FLIGHT: self.in_flight}

    def changed(self, values: Mapping[str, str]) -> Self:
        """In an ensemble, a name without a member's before it changes every member that has it."""
        unused, stages = values.keys() - {_IN_FLIGHT, _LEVELS}, []
        for stage in self.stages:
            spellings = {prefix + name: name for prefix in ("", f"{stage.model}.") for name in stage.names()}
            own = {name: values[key] for key, name in spellings.items() if key in values}
            stages.append(stage.changed(own, is_whole=values.keys() >= self.describe().keys()))
            unused -= spellings.keys()
        if unused and "batch" in min(unused) and not any(stage.has_batcher_settings for stage in self.stages):
            raise BadInput(f"{min(unused)} cannot be set: the model has max_batch_size 0, or keeps sequences")
        if unused:
            known = [self._prefix(stage) + name for stage in self.stages for name in stage.names()]
            raise unknown_setting(min(unused), [*known, _IN_FLIGHT])
        kept = self.own_in_flight if tuple(stages) == self.stages else 0
        return replace(
            self,
            stages=tuple(stages),
            priority_levels=whole_number(dict(values), _LEVELS, self.priority_levels, 0, 16),
            own_in_flight=whole_number(dict(values), _IN_FLIGHT, kept, 0, 10**6),
        )

    def _prefix(self, stage: StageSettings) -> str:
        return f"{stage.model}." if len(self.stages) > 1 else ""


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
    """A field that is not tuned is not touched."""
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
    per_group, extra = divmod(-(-instances // parts.gpus_of(name)), len(config.instance_group))
    for index, group in enumerate(config.instance_group):
        group.count = max(1, per_group + (index < extra))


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
    for sla_class in mix.classes:
        if sla_class.targets.attainment and sla_class.targets.latency_s and sla_class.priority <= levels:
            # A request that has already missed goes behind those that can still make it.
            policy = batching.priority_queue_policy[sla_class.priority]
            policy.timeout_action = policy.DELAY
            timeout_us = round(sla_class.targets.latency_s * 1e6)
            policy.default_timeout_microseconds = max(policy.default_timeout_microseconds, timeout_us)
