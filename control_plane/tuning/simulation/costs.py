"""Cost models: how long a step or a batch takes, fitted to measurements."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from control_plane.scheduling.steps import StepShape

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Curve:
    """Seconds against size: straight between its knots, never falling, and proportional past the last."""

    knots: tuple[float, ...]
    seconds: tuple[float, ...]

    def table(self, largest: int, per_unit: float = 1.0) -> list[float]:
        """The seconds for 0 to `largest` units, of which `per_unit` make a size of one."""
        return _table(self, largest, per_unit)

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
    knots = [0.0]
    for knot in (4.0, 16.0, 64.0):
        # A segment needs measurements on both sides of its end.
        if sizes.min() < knot <= sizes.max() / 2:
            knots.append(knot)
    knots.append(float(sizes.max()))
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


@dataclass(frozen=True)
class StepCost:
    """An LLM step: a curve in its tokens, plus its decodes (logits and a send each) and its attention."""

    tokens: Curve
    decode_s: float
    decode_context_s: float
    chunk_attention_s: float
    # Measured over predicted, in the order measured: replaying them keeps the machine's slow spells.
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
        jitter = _smoothed(seconds) / _smoothed(predicted)
        decode_s, decode_context_s, chunk_attention_s = terms.tolist()
        return cls(curve, decode_s, decode_context_s, chunk_attention_s, jitter.tolist(), transport_s)


def _smoothed(seconds: Floats, steps: int = 5) -> Floats:
    return np.convolve(seconds, np.ones(min(steps, len(seconds))), mode="same")


@dataclass(frozen=True)
class BatchCost:
    """A batch on one instance, while all are busy: a curve in requests of the workload's mean size."""

    rows: Curve
    mean_size: float
