"""A page as one HTML file that needs no network."""

import base64
import hashlib
from importlib.resources import files

import jinja2
from plotly.offline import get_plotlyjs

from control_plane.report.blocks import Page
from control_plane.report.formats import printable

_PACKAGE = "control_plane.report"


def render(page: Page) -> str:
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
