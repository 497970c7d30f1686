"""When each request is sent, and how long it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from control_plane.errors import BadInput
from control_plane.spec.workload import Arrivals, Lengths, Workload

# Gaps from a gamma distribution of this shape vary twice as much as Poisson ones.
BURSTY_SHAPE = 0.25

# A prompt's leading blocks, each as (id, tokens). Prompts share just their common leading blocks.
Prefix = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class LengthLimits:
    """What a model takes, in tokens of prompt and answer together."""

    total_tokens: int
    generates: bool
    # For inputs whose size is not the workload's to choose: a request has one of these sizes.
    sizes: tuple[int, ...] = ()

    def refuse_oversized(self, workload: Workload, model: str) -> None:
        if self.sizes:
            return
        trace = workload.replay
        prompt = _p95(trace.prompt_tokens if trace else None, workload.prompt_tokens)
        output = _p95(trace.output_tokens if trace else None, workload.output_tokens)
        if (tokens := prompt + output * self.generates) > self.total_tokens:
            keys = "prompt_tokens and output_tokens" if self.generates else "prompt_tokens"
            fix = (
                "set --length-scale or --max-prompt-tokens" if trace else f"lower {keys} in a --workload file"
            )
            raise BadInput(
                f"the workload reaches {tokens} tokens at its p95, but '{model}' takes "
                f"{self.total_tokens}: {fix}"
            )


@dataclass(frozen=True)
class Schedule:
    rate_rps: float
    at_s: NDArray[np.float64]
    prompt_tokens: NDArray[np.int64]  # or the size of an input without tokens
    output_tokens: NDArray[np.int64]
    classes: NDArray[np.int64]  # indices into a mix
    prefixes: Sequence[Prefix] = ()  # empty if no request has one

    def __len__(self) -> int:
        return len(self.at_s)

    def prefix(self, index: int) -> Prefix:
        return self.prefixes[index] if self.prefixes else ()

    @property
    def duration_s(self) -> float:
        return len(self) / self.rate_rps

    def middle(self, count: int) -> "Schedule":
        """At most this many consecutive requests, at the same mean rate."""
        if count >= len(self):
            return self
        first = (len(self) - count) // 2
        rows, span_s = slice(first, first + count), self.at_s[first + count] - self.at_s[first]
        at_s = (self.at_s[rows] - self.at_s[first]) * (count / self.rate_rps / (span_s or 1))
        columns = self.prompt_tokens[rows], self.output_tokens[rows], self.classes[rows]
        return Schedule(self.rate_rps, at_s, *columns, self.prefixes[rows])

    def at_rate(self, rate_rps: float) -> "Schedule":
        """The same requests and the same pattern, played faster or slower."""
        return replace(self, rate_rps=rate_rps, at_s=self.at_s * (self.rate_rps / rate_rps))


def draw_schedule(
    workload: Workload,
    limits: LengthLimits,
    count: int,
    rate_rps: float,
    random: np.random.Generator,
    shares: Sequence[float] = (1.0,),
) -> Schedule:
    """Of a trace, a stretch that begins anywhere, and goes round if the trace is too short."""
    trace = workload.replay
    rows = _stretch(len(trace), count, random) if trace else np.arange(count)

    def lengths(recorded: NDArray[np.int64] | None, described: Lengths) -> NDArray[np.int64]:
        return _lengths(described, count, random) if recorded is None else recorded[rows]

    if trace and trace.at_s is not None and trace.rate_rps:
        at_s = _replayed_s(trace.at_s, rows)
    else:
        at_s = _arrivals_s(workload.arrivals, count, random)
    if limits.sizes:
        prompts = random.choice(limits.sizes, count)
    else:
        prompts = lengths(trace.prompt_tokens if trace else None, workload.prompt_tokens)
        prompts = prompts.clip(1, limits.total_tokens - limits.generates)
    outputs = np.zeros_like(prompts)
    if limits.generates:
        outputs = lengths(trace.output_tokens if trace else None, workload.output_tokens)
        outputs = outputs.clip(1, limits.total_tokens - prompts)
    return Schedule(rate_rps, at_s / rate_rps, prompts, outputs, _classes(shares, count, random))


def _p95(recorded: NDArray[np.int64] | None, described: Lengths) -> int:
    return described.p95 if recorded is None else int(np.percentile(recorded, 95))


def _stretch(length: int, count: int, random: np.random.Generator) -> NDArray[np.int64]:
    first = random.integers(length - count + 1) if count <= length else random.integers(length)
    return np.asarray((first + np.arange(count)) % length)


def _replayed_s(recorded_s: NDArray[np.float64], rows: NDArray[np.int64]) -> NDArray[np.float64]:
    """The recorded gaps in proportion, at one request a second in all."""
    mean_gap_s = recorded_s[-1] / (len(recorded_s) - 1)
    gaps_s = np.where(
        rows + 1 < len(recorded_s), recorded_s.take(rows + 1, mode="clip") - recorded_s[rows], mean_gap_s
    )
    ends_s = gaps_s.cumsum()
    # A stretch within one tick of a coarse clock is a single burst.
    return np.asarray((ends_s - gaps_s) * (len(rows) / (ends_s[-1] or 1)))


def _classes(shares: Sequence[float], count: int, random: np.random.Generator) -> NDArray[np.int64]:
    """Each class has its share exactly, in a random order."""
    if len(shares) == 1:
        return np.zeros(count, np.int64)
    return np.asarray(np.searchsorted(np.cumsum(shares)[:-1], (random.permutation(count) + 0.5) / count))


def _arrivals_s(arrivals: Arrivals, count: int, random: np.random.Generator) -> NDArray[np.float64]:
    """Exactly `count` arrivals in `count` seconds, so that a short run offers the rate that it claims."""
    if arrivals == "constant":
        return np.arange(count, dtype=np.float64)
    ends = random.gamma(BURSTY_SHAPE if arrivals == "bursty" else 1, size=count + 1).cumsum()
    return np.asarray(ends[:-1] * (count / ends[-1]))


def _lengths(lengths: Lengths, count: int, random: np.random.Generator) -> NDArray[np.int64]:
    """One draw from each of `count` equal slices of the distribution, so that every run has its tail."""
    sigma = np.log(lengths.p95 / lengths.median) / NormalDist().inv_cdf(0.95)
    shares = ((random.permutation(count) + random.random(count)) / count).clip(1e-9, 1 - 1e-9)
    return np.asarray(np.rint(lengths.median * np.exp(sigma * ndtri(shares)).clip(0, 1e9)), np.int64)
