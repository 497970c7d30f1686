"""`plan.json`: what a TensorRT plan was built from and for, and so whether it can still be loaded."""

import importlib.metadata
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from control_plane.errors import HeadwayError
from control_plane.files import write_atomically
from control_plane.gpus import gpus
from control_plane.model_contract.manifest import PLAN_FILE, Manifest

FORMAT = 1
RECORD_FILE = "plan.json"


@dataclass(frozen=True)
class PlanShapes:
    usual_rows: list[int]  # an optimization profile for each
    most_rows: int
    usual_tokens: int
    most_tokens: int

    def bounds(self, dims: list[int], usual_rows: int) -> list[list[int]]:
        """The least, usual and most shape of an input. -1 is the batch if first, and else the tokens."""
        return [
            [size if size >= 0 else tokens if axis else rows for axis, size in enumerate(dims)]
            for rows, tokens in ((1, 1), (usual_rows, self.usual_tokens), (self.most_rows, self.most_tokens))
        ]


@dataclass(frozen=True)
class PlanRecord:
    precision: str
    shapes: PlanShapes
    built_for: dict[str, str]

    def write(self, folder: Path) -> None:
        write_atomically(
            folder / RECORD_FILE, json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n"
        )

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if it is absent or damaged, since a plan can be built again."""
        try:
            fields = json.loads((folder / RECORD_FILE).read_text())
            if fields["format"] > FORMAT:
                raise HeadwayError(f"{folder / RECORD_FILE} was written by a newer Headway: upgrade")
            return cls(fields["precision"], PlanShapes(**fields["shapes"]), dict(fields["built_for"]))
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def staleness(self, folder: Path) -> str:
        """Why it must be built again, if it must."""
        if not (folder / PLAN_FILE).exists():
            return "its file is missing"
        now = circumstances(folder)
        changed = [key for key in now if self.built_for.get(key) != now[key]]
        return ", and ".join(f"{key} was {self.built_for.get(key)} and is {now[key]}" for key in changed)


def circumstances(folder: Path) -> dict[str, str]:
    gpu = gpus()[0] if gpus() else None
    return {
        "the GPU": f"{gpu.name} ({gpu.capability})" if gpu else "none",
        "TensorRT": tensorrt_version() or "none",
        "the weights' fingerprint": Manifest.read(folder).fingerprint,
    }


def tensorrt_version() -> str | None:
    """Without importing it, which loads a gigabyte of libraries."""
    for name in ("tensorrt", "tensorrt_cu13", "tensorrt_cu12"):
        for found in importlib.metadata.distributions(name=name):
            return found.version
    return None
