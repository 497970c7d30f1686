"""Arrivals and requests for a case, drawn here so that the truth shares no sampling with the tuner."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np
from tritonclient.grpc import service_pb2

from benchmarks.tuner.models import ROW_VALUES, Case

# As a workload's `bursty` is documented: gamma gaps that vary twice as much as Poisson ones.
_BURSTY_SHAPE = 0.25


@dataclass(frozen=True)
class Arrivals:
    rate_rps: float
    at_s: np.ndarray
    lengths: np.ndarray

    def at_rate(self, rate_rps: float) -> "Arrivals":
        return replace(self, rate_rps=rate_rps, at_s=self.at_s * (self.rate_rps / rate_rps))


def draw(case: Case, count: int, rate_rps: float, random: np.random.Generator) -> Arrivals:
    shape = _BURSTY_SHAPE if case.bursty else 1
    at_s = random.gamma(shape, 1 / (shape * rate_rps), count).cumsum()
    if not case.lengths:
        return Arrivals(rate_rps, at_s, np.full(count, ROW_VALUES))
    median, p95 = case.lengths
    sigma = math.log(p95 / median) / NormalDist().inv_cdf(0.95)
    lengths = random.lognormal(math.log(median), sigma, count).round().clip(1).astype(int)
    return Arrivals(rate_rps, at_s, lengths)


def encoded_request(case: Case, length: int) -> bytes:
    request = service_pb2.ModelInferRequest(model_name=case.name, raw_input_contents=[bytes(4 * length)])
    request.inputs.add(name="x", datatype="FP32", shape=[1, length])
    return request.SerializeToString()
