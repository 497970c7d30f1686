"""Reads Triton's metrics page."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read_page(url: str) -> str:
    with _DIRECT.open(url, timeout=5) as response:
        return str(response.read().decode())


def model_metrics(url: str, model: str) -> dict[str, float]:
    """Each metric of a model, summed over its other labels."""
    totals: dict[str, float] = {}
    for family in text_string_to_metric_families(read_page(url)):
        for sample in family.samples:
            if sample.labels.get("model") == model:
                totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals
