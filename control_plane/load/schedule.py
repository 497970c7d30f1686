"""When each request is sent, and how long it is."""

from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from control_plane.errors import BadInput
from control_plane.spec.workload import Arrivals, Lengths, Workload

# Gaps from a gamma distribution of this shape vary twice as much as Poisson ones.
BURSTY_SHAPE = 0.25


@dataclass(frozen=True)
class LengthLimits:
    """What a model takes, in tokens of prompt and answer together."""

    total_tokens: int
    generates: bool

    def refuse_oversized(self, workload: Workload, model: str) -> None:
        tokens = workload.prompt_tokens.p95 + (workload.output_tokens.p95 if self.generates else 0)
        if tokens > self.total_tokens:
            keys = "prompt_tokens and output_tokens" if self.generates else "prompt_tokens"
            raise BadInput(
                f"the workload reaches {tokens} tokens at its p95, but '{model}' takes "
                f"{self.total_tokens}: lower {keys} in a --workload file"
            )


@dataclass(frozen=True)
class Schedule:
    rate_rps: float
    at_s: NDArray[np.float64]
    prompt_tokens: NDArray[np.int64]
    output_tokens: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.at_s)

    @property
    def duration_s(self) -> float:
        return len(self) / self.rate_rps

    def at_rate(self, rate_rps: float) -> "Schedule":
        """The same requests and the same pattern, played faster or slower."""
        return replace(self, rate_rps=rate_rps, at_s=self.at_s * (self.rate_rps / rate_rps))


def draw_schedule(
    workload: Workload, limits: LengthLimits, count: int, rate_rps: float, random: np.random.Generator
) -> Schedule:
    at_s = _arrivals_s(workload.arrivals, count, random) / rate_rps
    prompts = _lengths(workload.prompt_tokens, count, random).clip(1, limits.total_tokens - limits.generates)
    outputs = np.zeros_like(prompts)
    if limits.generates:
        outputs = _lengths(workload.output_tokens, count, random).clip(1, limits.total_tokens - prompts)
    return Schedule(rate_rps, at_s, prompts, outputs)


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
