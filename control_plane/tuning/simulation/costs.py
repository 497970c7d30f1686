"""How long a step or a batch takes, fitted to measurements, and how fast the machine runs against that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from statistics import fmean
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from control_plane.scheduling.steps.step import StepShape

Floats = NDArray[np.float64]
_TIMING_ERROR = 0.005
_MIN_SIZES_PER_CLIFF = 5
_ERROR_LEFT_BY_A_CLIFF = 0.3
_CLIFF_WIDTH = 1e-3
_STEPS_PER_SPELL = 200
_DEVIATIONS = np.random.default_rng(0).standard_normal(4099)


@dataclass(frozen=True)
class Curve:
    """Seconds against size: straight between its knots, never falling, and proportional past the last."""

    knots: tuple[float, ...]
    seconds: tuple[float, ...]

    def table(self, largest: int, per_unit: float = 1.0) -> list[float]:
        """The seconds for 0 to `largest` units, of which `per_unit` make a size of one."""
        return _table(self, largest, per_unit)

    @property
    def cliffs(self) -> list[float]:
        """The sizes right after which the cost jumps."""
        return [size for size, after in pairwise(self.knots) if after - size < 2 * _CLIFF_WIDTH]

    def at(self, sizes: Floats | float) -> Floats:
        return np.asarray(np.interp(sizes, self.knots, self.seconds) * np.maximum(sizes / self.knots[-1], 1))


@lru_cache(maxsize=64)
def _table(curve: Curve, largest: int, per_unit: float) -> list[float]:
    table: list[float] = curve.at(np.arange(largest + 1) / per_unit).tolist()
    return table


def fit_curve(
    sizes: Floats, seconds: Floats, weights: Floats, extras: Floats | None = None
) -> tuple[Curve, Floats]:
    """A curve in `sizes`, and a cost for each column of `extras`, with the least weighted relative error."""
    # A segment needs measurements on both sides of its end.
    bends = [knot for knot in (4.0, 16.0, 64.0) if sizes.min() < knot <= sizes.max() / 2]
    knots = [0.0, *bends, float(sizes.max())]
    widths = np.diff(knots)
    segments = (sizes[:, None] - np.array(knots[:-1])).clip(0, widths)
    features = np.column_stack([np.ones(len(sizes)), segments, *([] if extras is None else extras.T)])
    scale = np.abs(features).max(axis=0).clip(min=1)
    expected = seconds
    # Dividing by the measurements would favour those that came out low, so refit against the fit.
    for _ in range(3):
        row_weights = np.sqrt(weights) / expected
        terms = nnls(features / scale * row_weights[:, None], seconds * row_weights)[0] / scale
        expected = (features @ terms).clip(min=1e-9)
    at_knots = terms[0] + np.concatenate([[0], (terms[1 : len(knots)] * widths).cumsum()])
    return Curve(tuple(knots), tuple(at_knots.tolist())), terms[len(knots) :]


def fit_batches(samples: Sequence[Sequence[float]], largest: float) -> Curve:
    """From (size, mean seconds, count), with its cliffs, and carried on to `largest` at its last slope."""
    sizes, seconds, counts = np.array(samples).T
    cliffs: list[float] = []

    def fit(after: list[float]) -> tuple[float, Curve, Floats]:
        steps = (sizes[:, None] > np.array(after)).astype(np.float64)
        curve, heights = fit_curve(sizes, seconds, counts, steps)
        errors = np.log(seconds / (curve.at(sizes) + steps @ heights).clip(min=1e-9))
        # Errors that the clock alone explains are no sign of a cliff.
        return float(np.average(errors**2, weights=counts)) + _TIMING_ERROR**2, curve, heights

    error, curve, heights = fit(cliffs)
    measured = np.unique(sizes).tolist()
    while len(measured) >= _MIN_SIZES_PER_CLIFF * (len(cliffs) + 1):
        size = min(measured[:-1], key=lambda size: fit([*cliffs, size])[0])
        if (better := fit([*cliffs, size]))[0] > _ERROR_LEFT_BY_A_CLIFF * error:
            break
        cliffs.append(size)
        error, curve, heights = better
    # A cliff lies right after the last size that was seen to be short of it.
    knots = np.unique(
        [*curve.knots, *cliffs, *(size + _CLIFF_WIDTH for size in cliffs), max(largest, sizes.max())]
    )
    slope = (curve.seconds[-1] - curve.seconds[-2]) / (curve.knots[-1] - curve.knots[-2])
    smooth = np.interp(knots, curve.knots, curve.seconds) + slope * (knots - curve.knots[-1]).clip(min=0)
    return Curve(tuple(knots.tolist()), tuple((smooth + (knots[:, None] > cliffs) @ heights).tolist()))


@dataclass(frozen=True)
class StepCost:
    """An LLM step: a curve in its tokens, plus its decodes (logits and a send each) and its attention."""

    tokens: Curve
    decode_s: float
    decode_context_s: float
    chunk_attention_s: float
    # Measured over predicted, in the order measured. Spells of many steps are left to `Speed`.
    jitter: list[float]
    # From a client's send to the engine, and from the engine to the client.
    transport_s: float = 0.0

    @classmethod
    def fit(
        cls, seconds: Floats, shapes: Sequence[StepShape] | Floats, transport_s: float = 0.0
    ) -> "StepCost":
        decodes, prompt_tokens, decode_context, chunk_attention = np.asarray(shapes, np.float64).T
        sizes = decodes + prompt_tokens
        extras = np.column_stack([decodes, decode_context, chunk_attention])
        curve, terms = fit_curve(sizes, seconds, np.ones(len(seconds)), extras)
        predicted = np.interp(sizes, curve.knots, curve.seconds) + extras @ terms
        # A stall is a length of time, not a ratio: one in a short step must not multiply a long one.
        jitter = _ratios(seconds, predicted, 5) / _ratios(seconds, predicted, _STEPS_PER_SPELL)
        decode_s, decode_context_s, chunk_attention_s = terms.tolist()
        return cls(curve, decode_s, decode_context_s, chunk_attention_s, jitter.tolist(), transport_s)


def _ratios(seconds: Floats, predicted: Floats, steps: int) -> Floats:
    window = np.ones(min(steps, len(seconds)))
    return np.asarray(np.convolve(seconds, window, mode="same") / np.convolve(predicted, window, mode="same"))


@dataclass(frozen=True)
class BatchCost:
    """A batch on one instance, while all are busy: a curve in requests of the workload's mean size."""

    rows: Curve
    mean_size: float


@dataclass(frozen=True)
class Speed:
    """Each slowdown lasts for one spell, in the order measured, and then they repeat."""

    slowdowns: tuple[float, ...] = (1.0,)
    spell_s: float = 3.0
    jitter: float = 0.0  # the standard deviation of the logarithm of one batch's time

    @property
    def mean_slowdown(self) -> float:
        return fmean(self.slowdowns)

    def slowdown_at(self, now: float) -> float:
        return self.slowdowns[int(now / self.spell_s) % len(self.slowdowns)]

    def jitters(self) -> list[float]:
        """Factors on one batch after another, with a mean of 1."""
        factors = np.exp(self.jitter * _DEVIATIONS)
        return list((factors / factors.mean()).tolist())

    def slowed(self, factor: float) -> Self:
        return replace(self, slowdowns=tuple(factor * slowdown for slowdown in self.slowdowns))

    def within(self, seconds: float) -> Self:
        """With spells short enough that a run of this length meets them all."""
        return replace(self, spell_s=min(self.spell_s, seconds / len(self.slowdowns)))
