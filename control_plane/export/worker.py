"""The process that does an export: `python -m control_plane.export.worker CHECKPOINT FOLDER [KIND]`.

It is a process of its own so that torch's memory is returned before Triton starts. Its last line of
output is the outcome, as JSON.
"""

import json
import sys
from pathlib import Path

from control_plane.errors import BadInput, HeadwayError
from control_plane.machine import die_with_parent


def export(checkpoint: str, folder: Path, wanted_kind: str | None) -> str:
    import transformers

    from control_plane.export.checkpoint import fetch
    from control_plane.export.decoder import export_decoder, refuse_unsupported
    from control_plane.export.encoder import export_encoder

    config = transformers.AutoConfig.from_pretrained(
        fetch(checkpoint, weights=False), trust_remote_code=False
    )
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    if not is_encoder:
        refuse_unsupported(config)
    elif heads := [
        name for name in config.architectures or [] if name.endswith(("Classification", "Answering"))
    ]:
        raise BadInput(f"{heads[0]} is not supported: use an embedding model or a Llama checkpoint")
    kind = "encoder" if is_encoder else "decoder"
    if wanted_kind not in (None, kind):
        raise BadInput(
            f"it is a text {kind}, but the model it would replace is a text {wanted_kind}: use another --name"
        )
    source = fetch(checkpoint, weights=True)
    return (export_encoder if is_encoder else export_decoder)(checkpoint, source, folder)


def main(checkpoint: str, folder: str, wanted_kind: str | None = None) -> None:
    die_with_parent()
    outcome: dict[str, object]
    try:
        outcome = {"check": export(checkpoint, Path(folder), wanted_kind)}
    except Exception as error:
        message = " ".join(str(error).split())[:400]
        if not isinstance(error, HeadwayError):
            message = f"{type(error).__name__}: {message}"
        # transformers raises these for files that it cannot make sense of.
        damaged = isinstance(error, ValueError) or type(error).__name__ == "SafetensorError"
        absent = isinstance(error, OSError) and error.errno is None
        outcome = {"error": message, "bad_input": isinstance(error, BadInput) or damaged or absent}
    print(f"\n{json.dumps(outcome)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
