"""Writes a result's files: the report, its JSON, and a sweep's CSV."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
from plotly.offline import get_plotlyjs

from control_plane.errors import HeadwayError, Infeasible
from control_plane.files import write_atomically
from control_plane.report.blocks import Page
from control_plane.report.documents import result_path, sweep_csv, sweep_document, tune_document
from control_plane.report.findings import infeasible_message
from control_plane.report.formats import printable
from control_plane.report.stored import SCHEMA
from control_plane.report.sweep_page import sweep_page
from control_plane.report.tune_page import tune_page
from control_plane.spec.prices import Pricing
from control_plane.tuning.result import Setup, SweepResult, TuneResult

_PACKAGE = "control_plane.report"


def publish_tune(result: TuneResult, pricing: Pricing, sla_options: Sequence[str] = ()) -> dict[str, object]:
    document = tune_document(result, pricing)
    _write_json(result.setup, document)
    write_atomically(result_path(result.setup, ".html"), render(tune_page(result, pricing, sla_options)))
    return document


def publish_sweep(result: SweepResult, pricing: Pricing, csv_path: Path | None = None) -> dict[str, object]:
    own_csv_path, table = result_path(result.setup, ".csv"), sweep_csv(result)
    document = sweep_document(result, pricing, csv_path or own_csv_path)
    _write_json(result.setup, document)
    write_atomically(own_csv_path, table)
    write_atomically(result_path(result.setup, ".html"), render(sweep_page(result, pricing)))
    # Last, so that a path that cannot be written costs no result.
    if csv_path:
        try:
            _write_copy(csv_path, table)
        except OSError as error:
            raise HeadwayError(
                f"{csv_path}: cannot be written ({error.strerror}); the same table is in {own_csv_path}"
            ) from None
    return document


def tune_failure(result: TuneResult) -> HeadwayError | None:
    if result.error:
        return result.error
    return None if result.feasible else Infeasible(infeasible_message(result))


def _write_json(setup: Setup, document: dict[str, object]) -> None:
    text = json.dumps({"schema": SCHEMA, **document}, indent=2, allow_nan=False)
    write_atomically(result_path(setup, ".json"), text + "\n")


def _write_copy(path: Path, text: str) -> None:
    # A rename would replace a link or a pipe, such as /dev/stdout, instead of writing to it.
    if path.is_symlink() or (path.exists() and not path.is_file()):
        path.write_text(text, encoding="utf-8")
    else:
        write_atomically(path, text)


def render(page: Page) -> str:
    """As one HTML file that needs no network."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.policies["json.dumps_kwargs"] = {"allow_nan": False}
    scripts = []
    if any(section.charts for section in page.sections):
        scripts = [get_plotlyjs(), (files(_PACKAGE) / "templates/report.js").read_text(encoding="utf-8")]
    # Scripts are allowed by their hashes, so none could run even if a name slipped past the escaping.
    allowed = " ".join(map(_hash_source, scripts)) or "'none'"
    policy = (
        f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    return environment.get_template("report.html.jinja").render(page=page, policy=policy, scripts=scripts)


def _printable(value: object) -> object:
    # Markup is a subclass of str, and must stay as it is.
    return printable(value) if type(value) is str else value


def _hash_source(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
