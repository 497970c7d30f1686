"""The SLAs, models and config that a request names. None of them is ever looked for on disk."""

from collections.abc import Iterable, Sequence

from control_plane.api.schema import Message
from control_plane.errors import BadInput, brief, parse_option, suggest
from control_plane.gateway.models.catalog import Catalog
from control_plane.spec.documents import parse_mapping
from control_plane.spec.mix import MAX_CLASSES, SlaMix
from control_plane.spec.names import checked_name
from control_plane.spec.sla import Sla
from control_plane.triton.repository import DEFAULT_MODELS

_INLINE_NAME = "custom"


def named_sla_mix(slas: Sequence[Message], classes: dict[str, Sla]) -> SlaMix:
    if len(slas) > MAX_CLASSES:
        raise BadInput(f"slas: give at most {MAX_CLASSES}, not {len(slas)}")
    return SlaMix.weighted(
        [
            (_sla(each, f"slas[{index}]", classes), each.share if each.HasField("share") else None)
            for index, each in enumerate(slas)
        ]
    )


def _sla(written: Message, field: str, classes: dict[str, Sla]) -> Sla:
    if written.HasField("yaml"):
        source = f"{field}.yaml"
        return Sla.from_mapping(
            {"name": _INLINE_NAME, **parse_mapping(written.yaml.encode(), source)}, source
        )
    if not (sla := classes.get(written.name.strip().lower())):
        raise BadInput(
            f"{field}.name: the gateway has no class {brief(written.name)}: {suggest(written.name, classes)}"
            "\nFor another SLA, send its text as 'yaml'."
        )
    return sla


async def served_models(asked: Iterable[str], sla_mix: SlaMix, catalog: Catalog) -> tuple[str, ...]:
    served = catalog.names()
    names = (
        list(asked)
        or [model for sla in sla_mix.slas for model in sla.models or ()]
        or [model for model in DEFAULT_MODELS if model in served]
        or (served if len(served) == 1 else [])
    )
    if not names:
        raise BadInput(f"name a model; the gateway serves {', '.join(served) or 'none'}")
    models = tuple(dict.fromkeys(parse_option("model", checked_name, name) for name in names))
    for model in models:
        await catalog.get(model)
    return models
