"""An export's process: `python -m control_plane.export.worker CHECKPOINT FOLDER PRECISION [KIND]`.

It is a process of its own so that torch's memory is returned before Triton starts. Its last line of
output is the outcome, as JSON.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from control_plane.errors import BadInput, HeadwayError
from control_plane.export.checkpoint import fetch, fingerprint
from control_plane.model_contract.manifest import KINDS_BY_PRECISION, Kind, Manifest, Precision

_DESCRIPTIONS = {
    "decoder": "a text decoder",
    "encoder": "a text encoder",
    "reranker": "a reranker",
    "transcriber": "a speech model",
    "image_classifier": "an image classifier",
}


def export(checkpoint: str, folder: Path, wanted_kind: str | None, precision: Precision = "fp32") -> str:
    import transformers

    from control_plane.export import decoder, encoders, transcriber
    from control_plane.export.precision import halve

    kind = _kind_of(
        transformers.AutoConfig.from_pretrained(fetch(checkpoint, weights=False), trust_remote_code=False)
    )
    if wanted_kind and wanted_kind != kind:
        raise BadInput(
            f"it is {_DESCRIPTIONS[kind]}, but the model it would replace is {_DESCRIPTIONS[wanted_kind]}: "
            "use another --name"
        )
    if kind not in KINDS_BY_PRECISION[precision]:
        raise BadInput(
            f"int8 is for language models, embedders and rerankers, and it is {_DESCRIPTIONS[kind]}"
            if precision == "int8"
            else f"it is {_DESCRIPTIONS[kind]}, which is exported only in fp32"
        )
    exporter = {
        "decoder": decoder.export_decoder,
        "encoder": encoders.export_encoder,
        "reranker": encoders.export_reranker,
        "transcriber": transcriber.export_transcriber,
        "image_classifier": encoders.export_image_classifier,
    }[kind]
    check, max_tokens, shapes = exporter(fetch(checkpoint, weights=True), folder, precision)
    if precision == "fp16" and kind != "decoder":
        check += f"; {halve(folder, max_tokens)}"
    Manifest(kind, checkpoint, precision, max_tokens, fingerprint(folder), **shapes).write(folder)
    return check


def _kind_of(config: Any) -> Kind:
    """Refuses what is not supported, before any weights are downloaded."""
    import transformers

    from control_plane.export.decoder import refuse_unsupported

    head = next(iter(config.architectures or []), "")
    if config.model_type == "timm_wrapper":
        raise BadInput("timm checkpoints are not supported: use one made for transformers")
    if head.endswith("ForSequenceClassification"):
        if config.num_labels != 1:
            raise BadInput(f"{head} with {config.num_labels} labels is not supported: a reranker has one")
        return "reranker"
    if "ForImageClassification" in head:
        return "image_classifier"
    if head.endswith(("Classification", "Answering")):
        raise BadInput(
            f"{head} is not supported: use an embedder, a reranker, an image classifier, Whisper or Llama"
        )
    if config.model_type == "whisper":
        return "transcriber"
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        if head:
            raise BadInput(f"{head} has no labels: use a checkpoint that is made for image classification")
        return "image_classifier"
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder:
        return "encoder"
    refuse_unsupported(config)
    return "decoder"


def report(work: Callable[[], str]) -> None:
    outcome: dict[str, object]
    try:
        outcome = {"check": work()}
    except Exception as error:
        message = " ".join(str(error).split())[:400]
        if not isinstance(error, HeadwayError):
            message = f"{type(error).__name__}: {message}"
        # transformers raises these for files that it cannot make sense of.
        damaged = isinstance(error, ValueError) or type(error).__name__ == "SafetensorError"
        absent = isinstance(error, OSError) and error.errno is None
        outcome = {"error": message, "bad_input": isinstance(error, BadInput) or damaged or absent}
    print(f"\n{json.dumps(outcome)}")


def main(checkpoint: str, folder: str, precision: str, wanted_kind: str | None = None) -> None:
    report(lambda: export(checkpoint, Path(folder), wanted_kind, cast(Precision, precision)))


if __name__ == "__main__":
    main(*sys.argv[1:])
