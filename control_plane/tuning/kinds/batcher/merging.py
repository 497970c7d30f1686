"""What a tuned config tells the gateway of merging a model's requests into one call."""

from dataclasses import dataclass
from typing import Self

from control_plane.triton.configs import ModelConfig, parameter, set_parameters
from control_plane.tuning.parts import Configs, Parts

_ROWS, _VERSIONS = "tuned_merge_rows", "tuned_merge_versions"


@dataclass(frozen=True)
class Merging:
    rows: int  # the most that were shown to be independent in one request
    versions: tuple[str, ...]

    @classmethod
    def recorded_in(cls, config: ModelConfig) -> Self | None:
        rows, versions = parameter(config, _ROWS), parameter(config, _VERSIONS)
        is_whole = rows.isdecimal() and len(rows) < 10 and versions
        return cls(int(rows), tuple(versions.split(","))) if is_whole else None


def may_merge(parts: Parts) -> bool:
    """Whether the gateway would merge for such a model, were its rows independent."""
    return not (parts.streams or parts.stateful) and not any(
        config.response_cache.enable
        or config.batch_input
        or config.batch_output
        or any(tensor.allow_ragged_batch for tensor in config.input)
        or any(tensor.is_shape_tensor for tensor in (*config.input, *config.output))
        for config in parts.served.values()
    )


def write_merging(configs: Configs, parts: Parts, merging: Merging | None, *, batches: bool) -> None:
    """Merging does the dynamic batcher's work early, so it needs one that `batches` at every stage."""
    top = configs[parts.model]
    if merging and batches and (rows := min(merging.rows, top.max_batch_size)) > 1:
        set_parameters(top, **{_ROWS: rows, _VERSIONS: ",".join(merging.versions)})
    else:
        top.parameters.pop(_ROWS, None)
        top.parameters.pop(_VERSIONS, None)
