"""Writes a result's files: the report, its JSON, and a sweep's CSV."""

import json
from collections.abc import Sequence
from pathlib import Path

from control_plane.errors import HeadwayError, Infeasible
from control_plane.files import write_atomically
from control_plane.report.documents import result_path, sweep_csv, sweep_document, tune_document
from control_plane.report.findings import infeasible_message
from control_plane.report.html import render
from control_plane.report.stored import SCHEMA
from control_plane.report.sweep_page import sweep_page
from control_plane.report.tune_page import tune_page
from control_plane.spec.prices import Pricing
from control_plane.tuning.result import Setup, SweepResult, TuneResult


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
