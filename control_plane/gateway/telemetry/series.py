"""The counts of one model, class and tenant.

They are plain numbers, since prometheus_client takes a lock for each update and cannot add up workers'.
"""

import operator
from bisect import bisect_left
from collections import defaultdict
from typing import Self

BUCKETS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 120)
HISTOGRAMS = {
    "queue": "Time held in the gateway",
    "ttft": "Time to the first token",
    "tpot": "Time a token, after the first",
    "latency": "Time to the whole answer",
}
# Each has one more label.
COUNTERS = {
    "requests": ("Requests that ended, by how", "outcome"),
    "refusals": ("Requests refused, by why", "reason"),
    "sla_requests": ("Requests judged against their targets", "met"),
    "cache_requests": ("Cacheable requests, by where the answer came from", "result"),
    "tokens": ("Tokens served; rows, for a model without text", "kind"),
    "fallbacks": ("Requests that another model answered", "to"),
}
_ATTAINMENT_MEMORY = 1000
Labels = tuple[str, str, str]


class Histogram:
    __slots__ = ("counts", "sum_s")

    def __init__(self) -> None:
        self.counts, self.sum_s = [0] * (len(BUCKETS_S) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKETS_S, seconds)] += 1
        self.sum_s += seconds


class Series:
    __slots__ = ("attainment", "counters", "histograms", "judged")

    def __init__(self) -> None:
        self.counters: dict[str, defaultdict[str, int]] = {name: defaultdict(int) for name in COUNTERS}
        self.histograms = {name: Histogram() for name in HISTOGRAMS}
        self.judged, self.attainment = 0, 0.0

    def judge(self, met: bool) -> None:
        self.counters["sla_requests"]["true" if met else "false"] += 1
        if self.judged < _ATTAINMENT_MEMORY:
            self.judged += 1
        self.attainment += (met - self.attainment) / self.judged

    def add(self, later: Self) -> None:
        for name, counter in later.counters.items():
            for label, count in counter.items():
                self.counters[name][label] += count
        for name, histogram in later.histograms.items():
            own = self.histograms[name]
            own.counts = list(map(operator.add, own.counts, histogram.counts))
            own.sum_s += histogram.sum_s
        if later.judged:
            self.judged = min(self.judged + later.judged, _ATTAINMENT_MEMORY)
            self.attainment += (later.attainment - self.attainment) * later.judged / self.judged
