"""The models behind one name: itself, an ensemble's members, and a text model's encoder."""

from dataclasses import dataclass

from control_plane.triton.configs import ModelConfig, parameter

Configs = dict[str, ModelConfig]


@dataclass(frozen=True)
class Parts:
    """Each comes after those that it calls."""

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
        groups = self.served[self.encoder_of(stage) or stage].instance_group
        return any(group.kind == group.KIND_GPU for group in groups)

    def gpus_of(self, name: str) -> int:
        """That each of its groups has its count on."""
        return max([1, *(len(group.gpus) for group in self.served[name].instance_group)])
