"""What is kept between runs: a model's profile, and the progress of an unfinished tune or sweep.

Each file names what it was measured on by a key, and is used only while that key is unchanged.
"""

import fcntl
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field, TypeAdapter

from control_plane.errors import HeadwayError
from control_plane.files import write_atomically
from control_plane.triton.repository import PROFILE_PATH, Repository
from control_plane.tuning.job import Job
from control_plane.tuning.kinds.opening import AnyPerformance
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.search.observation import Observation
from control_plane.tuning.search.planner import Standing
from control_plane.tuning.settings import Settings

FORMAT = 1
# Of measuring. A profile by an earlier one can still be simulated, but a tune measures again.
_METHOD = 4
_RESULT_FOLDERS = {"configs", "reports", "profiles"}
# A larger file is known by its size and its time.
_MAX_HASHED_BYTES = 4_000_000
Content = TypeVar("Content")
# Version 1 kept trials on selected arrivals, which are no evidence. Such a tune begins again.
_JOURNAL_FORMAT = 2


@dataclass
class Profile:
    performance: Annotated[AnyPerformance, Field(alias="twin")]
    measurement_key: str
    notes: list[str]


class Stored(Generic[Content]):
    def __init__(self, path: Path, kind: type[Content], key: str, version: int = FORMAT) -> None:
        self.path, self._key, self._version = path, key, version
        self._adapter = TypeAdapter(kind)

    def read(self) -> Content | None:
        """None if it is absent, damaged or outdated: all of it can be measured again."""
        try:
            document = json.loads(self.path.read_bytes())
            if document["format"] > self._version:
                raise HeadwayError(f"{self.path} was written by a newer Headway: upgrade, or pass --fresh")
            return (
                self._adapter.validate_python(document["content"]) if document["key"] == self._key else None
            )
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, content: Content) -> None:
        # An alias is the name that the file format has for a field.
        fields = self._adapter.dump_python(content, by_alias=True)
        document = {"format": self._version, "key": self._key, "content": fields}
        write_atomically(self.path, json.dumps(document))


def stored_profile(job: Job) -> Stored[Profile]:
    return Stored(job.folder(job.model) / PROFILE_PATH, Profile, model_key(job))


def journal_path(job: Job, command: str) -> Path:
    return job.folder(job.model) / f"profiles/unfinished-{command}-{job.request.name}.json"


def digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def model_key(job: Job) -> str:
    """Of the machine, and of the model's files where they are at hand. It needs no server."""
    files = _files(job.repository, job.model, set()) if job.repository else []
    return digest(importlib.metadata.version("headway"), job.hardware, job.model, files)


def measurement_key(live_model: LiveModel[Any]) -> str:
    """Of all else that a profile depends on. The tightest target decides how far batches are measured."""
    job, callees = live_model.job, live_model.live.callees.get(live_model.job.model)
    called = callees.configs.values() if callees else ()
    return digest(
        live_model.triton_version,
        job.request.triton_binary,
        [config.SerializeToString(deterministic=True) for config in live_model.parts.served.values()],
        job.workload.fingerprint,
        (data := job.request.input_data) and (data.requests, data.sequence_lengths),
        live_model.mix.first_output_s,
        *["black box"] * job.request.black_box,
        [config.SerializeToString(deterministic=True) for config in called if config],
        _METHOD,
    )


def _files(repository: Repository, model: str, seen: set[str]) -> list[object]:
    if model in seen or model not in repository.models():
        return []
    seen.add(model)
    facts: list[object] = []
    root = repository.root / model
    for folder, folders, names in os.walk(root, followlinks=True):
        skipped = {"__pycache__", *(_RESULT_FOLDERS if Path(folder) == root else ())}
        folders[:] = sorted(set(folders) - skipped)
        for path in (Path(folder, name) for name in sorted(names)):
            if path.is_file():
                status = path.stat()
                is_small = status.st_size <= _MAX_HASHED_BYTES
                content = hashlib.sha256(path.read_bytes()).digest() if is_small else status.st_mtime_ns
                facts.append((str(path.relative_to(root)), status.st_size, content))
    for called in repository.callees(model):
        facts += _files(repository, called, seen)
    return facts


@dataclass
class Journal(Generic[Settings]):
    profile: Profile
    seed: int
    # As they were when the tune began, since it may have written a config before it was interrupted.
    previous: Settings
    last_tuned_rps: float | None
    finalists: list[Settings] = field(default_factory=list)
    standing: Standing[Settings] | None = None
    # Of each finalist that has been forecast, before any trial.
    predicted_rps: list[tuple[Settings, float]] = field(default_factory=list)
    observations: list[Observation[Settings]] = field(default_factory=list)
    is_finished: bool = False


def stored_journal(live_model: LiveModel[Settings]) -> Stored[Journal[Settings]]:
    job, request = live_model.job, live_model.job.request
    key = digest(
        model_key(job),
        measurement_key(live_model),
        live_model.mix,
        request.seed,
        request.lower_max_batch_size,
        request.together,
    )
    kind: Any = Journal[type(live_model.base)]  # type: ignore[misc]
    return Stored(journal_path(job, "tune"), kind, key, _JOURNAL_FORMAT)


@contextmanager
def tuning_lock(job: Job) -> Iterator[None]:
    """On the model's folder, so that it leaves no file, and ends with the process."""
    (folder := job.folder(job.model)).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HeadwayError(
                f"another tune of '{job.model}' is running, and each would slow the other: wait for it to end"
            ) from None
        yield
