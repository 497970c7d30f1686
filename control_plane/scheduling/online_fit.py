"""A linear model that keeps up with recent measurements."""

from collections.abc import Sequence
from operator import mul


class OnlineFit:
    """Least squares with weights that are never negative, and that forget old samples.

    Where the samples cannot tell two features apart, the earlier split between them stays.
    """

    def __init__(self, features: int, memory: int) -> None:
        self.samples = 0
        self.weights = [0.0] * features
        self._keep = 1 - 1 / memory
        self._products = [[0.0] * features for _ in range(features)]
        self._moments = [0.0] * features

    def predict(self, features: Sequence[float]) -> float:
        return float(sum(map(mul, self.weights, features)))

    def observe(self, features: Sequence[float], measured: float) -> None:
        if not self.samples:
            present = sum(value > 0 for value in features)
            self.weights = [measured / present / value if value else 0.0 for value in features]
        self.samples += 1
        for row, value in enumerate(features):
            self._moments[row] = self._keep * self._moments[row] + value * measured
            self._products[row] = [
                self._keep * old + value * other
                for old, other in zip(self._products[row], features, strict=True)
            ]
        # A few rounds of coordinate descent are enough, since each starts from the last answer.
        for _ in range(3):
            for row, products in enumerate(self._products):
                if products[row] > 1e-9:
                    error = self._moments[row] - self.predict(products)
                    self.weights[row] = max(0.0, self.weights[row] + error / products[row])


def blend(mean: float, sample: float) -> float:
    """A running mean, which begins at the first sample."""
    return mean + 0.1 * (sample - mean) if mean else sample
