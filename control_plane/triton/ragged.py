"""Whether requests of different shapes can share a batch.

Triton closes a batch at the first request in which an input has another shape, unless that input has
`allow_ragged_batch` in the config of the model that batches. An ensemble batches nothing itself.
"""

from collections.abc import Collection, Iterator, Mapping

from control_plane.triton.configs import ModelConfig

Configs = Mapping[str, ModelConfig]


def blocking_inputs(configs: Configs, model: str, varying: Collection[str]) -> dict[str, list[str]]:
    """By member, the inputs that differ in shape and are not ragged. Members without any are left out.

    `configs` has the model and its members at any depth. The model may be its own member.
    """
    blocking: dict[str, set[str]] = {}
    for member, inputs in _varying_inputs(configs, model, set(varying)):
        rigid = {t.name for t in configs[member].input if t.is_shape_tensor or not t.allow_ragged_batch}
        blocking.setdefault(member, set()).update(inputs & rigid)
    return {member: sorted(inputs) for member, inputs in blocking.items() if inputs}


def misplaced_flag_notes(configs: Configs) -> list[str]:
    """One for each flag on an ensemble's input that reaches a member without it."""
    notes = []
    for model, config in configs.items():
        for tensor in config.input if config.HasField("ensemble_scheduling") else ():
            places = [
                f"the input '{name}' in {member}/config.pbtxt"
                for member, name in dict.fromkeys(_readers(configs, model, tensor.name))
                if configs[member].max_batch_size
                and not any(t.name == name and t.allow_ragged_batch for t in configs[member].input)
            ]
            if tensor.allow_ragged_batch and places:
                notes.append(
                    f"allow_ragged_batch does nothing on the ensemble '{model}': it belongs on "
                    f"{' and '.join(places)}, if that model can take a ragged batch"
                )
    return notes


def _readers(configs: Configs, model: str, tensor: str) -> Iterator[tuple[str, str]]:
    """Each member that is handed this input of the model, and its own name for it."""
    if not configs[model].HasField("ensemble_scheduling"):
        yield model, tensor
    for step in configs[model].ensemble_scheduling.step:
        for name, source in sorted(step.input_map.items()):
            if source == tensor and step.model_name in configs:
                yield from _readers(configs, step.model_name, name)


def _varying_inputs(configs: Configs, model: str, varying: set[str]) -> Iterator[tuple[str, set[str]]]:
    """An output with a variable dimension is taken to vary if any input of its step does."""
    config = configs[model]
    if not config.HasField("ensemble_scheduling"):
        yield model, varying
        return
    steps = [step for step in config.ensemble_scheduling.step if step.model_name in configs]
    tensors = set(varying)
    # Steps may be listed in any order.
    for _ in steps:
        for step in steps:
            if tensors.intersection(step.input_map.values()):
                variable = {t.name for t in configs[step.model_name].output if -1 in t.dims}
                tensors.update(target for name, target in step.output_map.items() if name in variable)
    for step in steps:
        variable = {t.name for t in configs[step.model_name].input if -1 in t.dims or t.optional}
        inputs = {name for name, source in step.input_map.items() if source in tensors}
        yield from _varying_inputs(configs, step.model_name, inputs & variable)
