"""When each request is sent, how long it is, and which prompts begin alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import overload

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from control_plane.errors import BadInput
from control_plane.spec.trace.replay import Blocks
from control_plane.spec.workload import Arrivals, Lengths, Sampling, Workload

# Gaps from a gamma distribution of this shape vary twice as much as Poisson ones.
BURSTY_SHAPE = 0.25
# A log-normal distribution has no longest answer, so this quantile stands for a client's max_tokens.
MAX_ANSWER_QUANTILE = 0.999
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
    max_answer_tokens: int = 0  # of the workload, whether or not it was drawn
    sampling: Sampling = field(default_factory=Sampling)

    def __len__(self) -> int:
        return len(self.at_s)

    def prefix(self, index: int) -> Prefix:
        return self.prefixes[index] if self.prefixes else ()

    def max_tokens(self, limits: LengthLimits) -> NDArray[np.int64]:
        """What each request asks for, as a client that cannot know its answer's length would."""
        room = limits.total_tokens - self.prompt_tokens
        return np.asarray(np.maximum(room.clip(max=self.max_answer_tokens), self.output_tokens))

    @property
    def duration_s(self) -> float:
        """What the mean rate gives, or longer if the last arrival is later."""
        return float(self.at_s[-1:].max(initial=len(self) / self.rate_rps))

    def first(self, count: int) -> "Schedule":
        return self._rows(slice(count))

    def middle(self, count: int) -> "Schedule":
        """At most this many consecutive requests, at the same mean rate."""
        if count >= len(self):
            return self
        first = (len(self) - count) // 2
        rows, span_s = slice(first, first + count), self.at_s[first + count] - self.at_s[first]
        at_s = (self.at_s[rows] - self.at_s[first]) * (count / self.rate_rps / (span_s or 1))
        return replace(self._rows(rows), at_s=at_s)

    def _rows(self, rows: slice) -> "Schedule":
        return replace(
            self,
            at_s=self.at_s[rows],
            prompt_tokens=self.prompt_tokens[rows],
            output_tokens=self.output_tokens[rows],
            classes=self.classes[rows],
            prefixes=self.prefixes[rows],
        )

    def at_rate(self, rate_rps: float) -> "Schedule":
        """The same requests and the same pattern, played faster or slower."""
        return replace(self, rate_rps=rate_rps, at_s=self.at_s * (self.rate_rps / rate_rps))


def sample_schedule(
    workload: Workload,
    limits: LengthLimits,
    count: int,
    rate_rps: float,
    seed: int | Sequence[int],
    shares: Sequence[float] = (1.0,),
) -> Schedule:
    """Traffic as it comes, with its lulls and bursts: `rate_rps` is only the mean of the long run.

    With one seed, another rate gives the same requests, and a larger count begins with the smaller one's.
    """
    # A generator for each column, so that none depends on how much another has drawn.
    times, prompts, outputs, classes, groups, start = np.random.default_rng(seed).spawn(6)
    trace = workload.replay
    places = np.arange(count) + (start.integers(len(trace)) if trace else 0)
    if trace and trace.at_s is not None and trace.rate_rps:
        gaps_s = _recorded_gaps_s(trace.at_s, places) * trace.rate_rps
        at_s = np.append(0.0, gaps_s.cumsum())[:-1]
    elif workload.arrivals == "constant":
        at_s = np.arange(count, dtype=np.float64)
    else:
        shape = _gamma_shape(workload.arrivals)
        at_s = times.gamma(shape, 1 / shape, count).cumsum()
    sizes = _sizes(
        workload, limits, places, prompts, lambda: prompts.random(count), lambda: outputs.random(count)
    )
    return _schedule(
        workload, limits, rate_rps, at_s, places, sizes, _classes(shares, classes.random(count)), groups
    )


def draw_schedule(
    workload: Workload,
    limits: LengthLimits,
    count: int,
    rate_rps: float,
    random: np.random.Generator,
    shares: Sequence[float] = (1.0,),
) -> Schedule:
    """Evened out to exactly this rate, these shares and the whole range of lengths, for a point on a curve.

    That understates the tail, so evidence of attainment needs `sample_schedule`.
    Of a trace, a stretch that begins anywhere, and goes round if the trace is too short.
    """
    trace = workload.replay
    places = _stretch(len(trace), count, random) if trace else np.arange(count)

    def one_from_each_slice() -> NDArray[np.float64]:
        return (random.permutation(count) + random.random(count)) / count

    if trace and trace.at_s is not None and trace.rate_rps:
        at_s = _replayed_s(trace.at_s, places)
    else:
        at_s = _arrivals_s(workload.arrivals, count, random)
    sizes = _sizes(workload, limits, places, random, one_from_each_slice, one_from_each_slice)
    quantiles = (random.permutation(count) + 0.5) / count if len(shares) > 1 else np.zeros(count)
    return _schedule(workload, limits, rate_rps, at_s, places, sizes, _classes(shares, quantiles), random)


def _schedule(
    workload: Workload,
    limits: LengthLimits,
    rate_rps: float,
    at_s: NDArray[np.float64],
    places: NDArray[np.int64],
    sizes: tuple[NDArray[np.int64], NDArray[np.int64]],
    classes: NDArray[np.int64],
    random: np.random.Generator,
) -> Schedule:
    """`at_s` is at one request a second."""
    prefixes = _prefixes(workload, places, sizes[0], random) if limits.generates and not limits.sizes else ()
    longest = _max_answer_tokens(workload) if limits.generates else 0
    return Schedule(rate_rps, at_s / rate_rps, *sizes, classes, prefixes, longest, workload.sampling)


def _sizes(
    workload: Workload,
    limits: LengthLimits,
    places: NDArray[np.int64],
    random: np.random.Generator,
    prompt_quantiles: Callable[[], NDArray[np.float64]],
    output_quantiles: Callable[[], NDArray[np.float64]],
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Of the prompts and the answers."""
    trace = workload.replay
    if limits.sizes:
        prompts = random.choice(limits.sizes, len(places))
    else:
        if trace and trace.prompt_tokens is not None:
            prompts = trace.prompt_tokens[places % len(trace)]
        else:
            shared = workload.shared_prefix.tokens if workload.shared_prefix else 0
            prompts = _lengths(workload.prompt_tokens, prompt_quantiles()).clip(min=shared + 1)
        prompts = prompts.clip(1, limits.total_tokens - limits.generates)
    if not limits.generates:
        return prompts, np.zeros_like(prompts)
    if trace and trace.output_tokens is not None:
        outputs = trace.output_tokens[places % len(trace)]
    else:
        outputs = _lengths(workload.output_tokens, output_quantiles().clip(max=MAX_ANSWER_QUANTILE))
    return prompts, outputs.clip(1, limits.total_tokens - prompts)


def _max_answer_tokens(workload: Workload) -> int:
    if (trace := workload.replay) and trace.output_tokens is not None:
        return int(trace.output_tokens.max())
    return int(_lengths(workload.output_tokens, np.array([MAX_ANSWER_QUANTILE]))[0])


def _prefixes(
    workload: Workload, places: NDArray[np.int64], prompts: NDArray[np.int64], random: np.random.Generator
) -> Sequence[Prefix]:
    if shared := workload.shared_prefix:
        groups = random.integers(shared.groups, size=len(prompts)).tolist()
        made = {group: ((group, shared.tokens),) for group in set(groups)}
        fits = (prompts > shared.tokens).tolist()
        return [made[group] if fit else () for group, fit in zip(groups, fits, strict=True)]
    trace = workload.replay
    return TracedPrefixes(trace.blocks, places, prompts) if trace and trace.blocks else ()


def _p95(recorded: NDArray[np.int64] | None, described: Lengths) -> int:
    return described.p95 if recorded is None else int(np.percentile(recorded, 95))


def _stretch(length: int, count: int, random: np.random.Generator) -> NDArray[np.int64]:
    first = random.integers(length - count + 1) if count <= length else random.integers(length)
    return np.asarray(first + np.arange(count))


def _recorded_gaps_s(recorded_s: NDArray[np.float64], places: NDArray[np.int64]) -> NDArray[np.float64]:
    """After each request. The trace's last is followed by the mean gap, and then by its first."""
    rows, mean_gap_s = places % len(recorded_s), recorded_s[-1] / (len(recorded_s) - 1)
    return np.where(
        rows + 1 < len(recorded_s), recorded_s.take(rows + 1, mode="clip") - recorded_s[rows], mean_gap_s
    )


def _replayed_s(recorded_s: NDArray[np.float64], places: NDArray[np.int64]) -> NDArray[np.float64]:
    """The recorded gaps in proportion, at one request a second in all."""
    gaps_s = _recorded_gaps_s(recorded_s, places)
    ends_s = gaps_s.cumsum()
    # A stretch within one tick of a coarse clock is a single burst.
    return np.asarray((ends_s - gaps_s) * (len(places) / (ends_s[-1] or 1)))


def _classes(shares: Sequence[float], quantiles: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.asarray(np.searchsorted(np.cumsum(shares)[:-1], quantiles))


def _gamma_shape(arrivals: Arrivals) -> float:
    return BURSTY_SHAPE if arrivals == "bursty" else 1


def _arrivals_s(arrivals: Arrivals, count: int, random: np.random.Generator) -> NDArray[np.float64]:
    """Exactly `count` arrivals in `count` seconds, so that a short run offers the rate that it claims."""
    if arrivals == "constant":
        return np.arange(count, dtype=np.float64)
    ends = random.gamma(_gamma_shape(arrivals), size=count + 1).cumsum()
    return np.asarray(ends[:-1] * (count / ends[-1]))


def _lengths(lengths: Lengths, quantiles: NDArray[np.float64]) -> NDArray[np.int64]:
    sigma = np.log(lengths.p95 / lengths.median) / NormalDist().inv_cdf(0.95)
    factors = np.exp(sigma * ndtri(quantiles.clip(1e-9, 1 - 1e-9))).clip(0, 1e9)
    return np.asarray(np.rint(lengths.median * factors), np.int64)


@dataclass(frozen=True, eq=False)
class TracedPrefixes(Sequence[Prefix]):
    """Each is made when it is asked for, since a long prompt has thousands of blocks.

    An id stands for its block and all before it, which a trace's own ids need not.
    """

    blocks: Blocks
    # Rows of the trace, which count on past its end when a draw goes round.
    places: NDArray[np.int64]
    prompt_tokens: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.places)

    @overload
    def __getitem__(self, index: int) -> Prefix: ...

    @overload
    def __getitem__(self, index: slice) -> "TracedPrefixes": ...

    def __getitem__(self, index: int | slice) -> "Prefix | TracedPrefixes":
        if isinstance(index, slice):
            return replace(self, places=self.places[index], prompt_tokens=self.prompt_tokens[index])
        lap, row = divmod(int(self.places[index]), len(self.blocks.counts))
        # Each lap has blocks of its own, or a short trace would be answered from the cache.
        chained, start, length = lap, 0, int(self.prompt_tokens[index])
        prefix = []
        for number, written in enumerate(self.blocks.ids_of(row), 1):
            if start == length:
                break
            end = min(round(number * self.blocks.tokens), length)
            # The hash of whole numbers is the same in every process.
            chained = hash((chained, written, end))
            # Scaling may leave a block no tokens.
            if end > start:
                prefix.append((chained, end - start))
            start = end
        return tuple(prefix)
