"""A trace: requests that really arrived, made ready to replay."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from control_plane.errors import brief
from control_plane.spec.trace import TraceOptions, counted

PEAK_WINDOW_S = 300


@dataclass(frozen=True, eq=False)
class Blocks:
    """A trace's `hash_ids`: an id for each block of a prompt. A request's ids are a span of one array."""

    ids: NDArray[np.int64]
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    # Of each block, after scaling.
    tokens: float

    def ids_of(self, row: int) -> list[int]:
        return list(self.ids[self.starts[row] :][: self.counts[row]].tolist())

    @property
    def fingerprint(self) -> bytes:
        digest = hashlib.sha256(repr(self.tokens).encode())
        for column in (self.ids, self.starts, self.counts):
            digest.update(column.tobytes())
        return digest.digest()


@dataclass(frozen=True, eq=False)
class Log:
    """A file's requests as they were written, in its order."""

    source: str
    options: TraceOptions
    at_s: NDArray[np.float64] | None
    prompt_tokens: NDArray[np.float64] | None
    output_tokens: NDArray[np.float64] | None
    # Each request's model, as an index into the names.
    models: NDArray[np.int64] | None
    model_names: tuple[str, ...]
    # Written by a gateway or a proxy, which counts no tokens for a request that has none.
    recorded: bool
    notes: tuple[str, ...]
    blocks: Blocks | None = None


@dataclass(frozen=True, eq=False)
class Trace:
    """What is None is not in the file, and comes from the workload."""

    # Sorted, and from 0.
    at_s: NDArray[np.float64] | None = None
    prompt_tokens: NDArray[np.int64] | None = None
    output_tokens: NDArray[np.int64] | None = None
    # Whatever was assumed, skipped or changed.
    notes: tuple[str, ...] = ()
    source: str = "a trace"
    requests: int = 0
    # Kept only while there are models to choose from.
    log: Log | None = field(default=None, repr=False)
    blocks: Blocks | None = field(default=None, repr=False)

    @classmethod
    def from_log(cls, log: Log, rows: NDArray[np.int64]) -> "Trace":
        notes = list(log.notes)
        at_s = None
        if log.at_s is not None:
            if early := np.count_nonzero(np.diff(log.at_s[rows]) < 0):
                notes.append(f"sorted by time: {counted(early, 'row')} came after a later one")
                rows = rows[np.argsort(log.at_s[rows], kind="stable")]
            # To microseconds, which is all that a float holds of an epoch time.
            at_s = np.round(log.at_s[rows] - log.at_s[rows[0]], 6) / (log.options.rate_scale or 1)
            if (tied := np.count_nonzero(np.diff(at_s) == 0)) > len(rows) / 10:
                notes.append(
                    f"{counted(tied, 'request')} had the time of the one before, and will go with it"
                )
        if log.options.rate_scale:
            notes.append(f"the rate is scaled by {log.options.rate_scale:g}")
        if log.options.length_scale:
            notes.append(f"lengths are scaled by {log.options.length_scale:g}")
        prompts = _lengths("prompt", log.prompt_tokens, log.options.max_prompt_tokens, log, rows, notes)
        outputs = _lengths("output", log.output_tokens, log.options.max_output_tokens, log, rows, notes)
        kept = log if log.model_names else None
        if blocks := log.blocks:
            blocks = replace(blocks, starts=blocks.starts[rows], counts=blocks.counts[rows])
        return cls(at_s, prompts, outputs, tuple(notes), log.source, len(rows), kept, blocks)

    def __len__(self) -> int:
        return next((len(column) for column in self._columns if column is not None), self.requests)

    @property
    def _columns(self) -> tuple[NDArray[np.float64] | NDArray[np.int64] | None, ...]:
        return self.at_s, self.prompt_tokens, self.output_tokens

    @property
    def duration_s(self) -> float | None:
        """From the first arrival to the last."""
        return None if self.at_s is None else float(self.at_s[-1])

    @property
    def rate_rps(self) -> float | None:
        """One over the mean gap."""
        return (len(self) - 1) / self.duration_s if self.duration_s else None

    @property
    def peak_factor(self) -> float:
        """The rate of the busiest five minutes, over the mean rate."""
        if self.at_s is None or self.rate_rps is None or self.at_s[-1] <= PEAK_WINDOW_S:
            return 1.0
        in_window = np.searchsorted(self.at_s, self.at_s + PEAK_WINDOW_S) - np.arange(len(self))
        return max(1.0, float(in_window.max()) / PEAK_WINDOW_S / self.rate_rps)

    @property
    def burstiness(self) -> float | None:
        """The gaps' standard deviation over their mean: 0 for constant arrivals, and 1 for Poisson ones."""
        if self.at_s is None or self.rate_rps is None:
            return None
        return float(np.diff(self.at_s).std()) * self.rate_rps

    @property
    def models(self) -> dict[str, int]:
        """How many requests each model has, if the file says."""
        if self.log is None or self.log.models is None:
            return {}
        return dict(zip(self.log.model_names, np.bincount(self.log.models).tolist(), strict=True))

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(len(self)).encode())
        for column in self._columns:
            digest.update(b"-" if column is None else b"+" + column.tobytes())
        if self.blocks:
            digest.update(self.blocks.fingerprint)
        return digest.hexdigest()

    def without_blocks(self) -> "Trace":
        if self.blocks is None:
            return self
        return replace(self, blocks=None, notes=(*self.notes, "shared_prefix takes the place of hash_ids"))

    def model_index(self, name: str) -> int | None:
        """In any letter case."""
        names = [known.casefold() for known in self.log.model_names] if self.log else []
        return names.index(name.casefold()) if name.casefold() in names else None

    def for_model(self, name: str) -> "Trace":
        if self.log is None or (index := self.model_index(name)) is None or len(self.log.model_names) == 1:
            return self
        rows = np.flatnonzero(self.log.models == index)
        trace = Trace.from_log(self.log, rows)
        note = f"kept the {counted(len(rows), 'request')} for {brief(name)}, of {len(self):,}"
        return replace(trace, notes=(*trace.notes, note), log=None)


def _lengths(
    kind: str,
    written: NDArray[np.float64] | None,
    max_tokens: int | None,
    log: Log,
    rows: NDArray[np.int64],
    notes: list[str],
) -> NDArray[np.int64] | None:
    if written is None:
        return None
    counts = written[rows]
    if log.recorded and not counts.any():
        notes.append(f"no {kind} tokens were recorded, so those lengths are the workload's")
        return None
    if zeros := np.count_nonzero(counts == 0):
        notes.append(f"{counted(zeros, 'request')} had 0 {kind} tokens, and will have 1")
    counts = np.rint(counts * (log.options.length_scale or 1))
    if max_tokens and (clipped := np.count_nonzero(counts > max_tokens)):
        notes.append(f"clipped {counted(clipped, kind)} to {max_tokens:,} tokens")
    return np.asarray(counts.clip(1, max_tokens), np.int64)


def median_and_p95(lengths: NDArray[np.int64]) -> tuple[float, float]:
    median, p95 = np.percentile(lengths, [50, 95])
    return float(median), round(float(p95), 2)
