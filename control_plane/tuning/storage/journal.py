"""The progress of an unfinished tune, and the lock that keeps a second tune of the same model away."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic

from control_plane.errors import HeadwayError
from control_plane.tuning.job import Job
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.search.observation import Observation
from control_plane.tuning.search.planner import Standing
from control_plane.tuning.settings import Settings
from control_plane.tuning.storage.stored import (
    Profile,
    Stored,
    digest,
    journal_path,
    measurement_key,
    model_key,
)

# Version 1 kept trials on selected arrivals, which are no evidence. Such a tune begins again.
FORMAT = 2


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
    )
    kind: Any = Journal[type(live_model.base)]  # type: ignore[misc]
    return Stored(journal_path(job, "tune"), kind, key, FORMAT)


@contextmanager
def tuning_lock(job: Job) -> Iterator[None]:
    """On the model's folder, so that it leaves no file, and ends with the process."""
    (folder := job.folder(job.model)).mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise HeadwayError(
                f"another tune of '{job.model}' is running, and each would slow the other: wait for it to end"
            ) from None
        yield
    finally:
        os.close(descriptor)
