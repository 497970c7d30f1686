"""Publishes a result, and reads back all that a user would see of it."""

import io
import json
from pathlib import Path

import pytest
from rich.console import Console

from control_plane.report.publish import publish_sweep, publish_tune
from control_plane.report.terminal import sweep_summary, tune_summary
from control_plane.spec.prices import Pricing
from control_plane.tuning.result import TuneResult


def printed(summary):
    console = Console(file=io.StringIO(), soft_wrap=True, width=120)
    console.print(summary)
    return console.file.getvalue()


def publish(result, pricing=None, slas=("chat",)):
    """The document, the page without its scripts, and what the terminal shows."""
    pricing = pricing or Pricing()
    if isinstance(result, TuneResult):
        document, summary = publish_tune(result, pricing, slas), tune_summary(result, pricing, slas)
    else:
        document, summary = publish_sweep(result, pricing), sweep_summary(result, pricing)
    stored = json.loads(Path(document["json"]).read_text(), parse_constant=pytest.fail)
    assert stored == {"schema": 1, **document}
    return document, Path(document["report"]).read_text().partition("<script>")[0], printed(summary)
