"""Exports an image classifier with its labels, and checks the graph against `transformers`."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from control_plane.engine.runtimes.onnx_session import open_session
from control_plane.errors import BadInput, HeadwayError, brief
from control_plane.export.checkpoint import fingerprint, load_weights, read_json
from control_plane.export.decoder import LOGIT_TOLERANCE
from control_plane.model_contract.manifest import LABELS_FILE, ONNX_FILE, ImageShape, Manifest

# ImageNet's, for a convolutional network that states no size and takes any.
_USUAL_PIXELS = 224
_CHECK_BATCHES = (1, 2, 5)


class _Logits(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Any) -> Any:
        return self.model(pixel_values=pixel_values).logits


def image_size(source: Path, config: Any) -> tuple[int, int]:
    """The height and width that the checkpoint's preprocessing ends with."""
    settings = read_json(source / "processor_config.json", {}).get("image_processor") or read_json(
        source / "preprocessor_config.json", {}
    )
    cropped = settings.get("do_center_crop", True) and settings.get("crop_size")
    size = cropped or settings.get("size") or getattr(config, "image_size", None) or _USUAL_PIXELS
    match size:
        case int(side) | {"shortest_edge": int(side)} if side > 0:
            return side, side
        case [int(height), int(width)] | {"height": int(height), "width": int(width)} if (
            min(height, width) > 0
        ):
            return height, width
    raise BadInput(
        f"the image size {brief(str(size))} is not supported: give a height and a width in "
        "preprocessor_config.json"
    )


def export_image_classifier(checkpoint: str, source: Path, folder: Path) -> str:
    """Writes the model into `folder`, and says how well it matched."""
    classifier = load_weights(
        transformers.AutoModelForImageClassification, source, attn_implementation="eager"
    )
    config, model = classifier.config, _Logits(classifier).eval()
    shape = ImageShape(getattr(config, "num_channels", 3), *image_size(source, config), config.num_labels)
    images = torch.randn(max(_CHECK_BATCHES), *shape.pixel_dims, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(images).numpy()
    torch.onnx.export(
        model,
        (images[:3],),
        folder / ONNX_FILE,
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        external_data=True,
        verbose=False,
    )
    # Triton reads a label a line.
    labels = [" ".join(str(config.id2label.get(index, index)).split()) for index in range(shape.labels)]
    (folder / LABELS_FILE).write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")

    session = open_session(folder / ONNX_FILE)
    errors = [
        np.abs(session.run(None, {"pixel_values": images[:rows].numpy()})[0] - expected[:rows]).max()
        for rows in _CHECK_BATCHES
    ]
    error = float(np.max(errors))
    if not error <= LOGIT_TOLERANCE * np.abs(expected).max():
        raise HeadwayError(f"the exported classifier differs from transformers by {error:.2g} in a logit")
    Manifest("image_classifier", checkpoint, "fp32", 0, fingerprint(folder), image=shape).write(folder)
    return f"logits within {error:.1e} of transformers"
