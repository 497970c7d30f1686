"""The public names. `interface.txt` may gain lines, and may never lose one.

After adding a name, write it again: `python -m tests.contract.test_interface`.
"""

import ast
import json
from pathlib import Path

from control_plane import engine
from control_plane.api.schema import SERVICE
from control_plane.gateway.batches.routes import BatchApi
from control_plane.gateway.frontends.http import http_routes
from control_plane.operations.dashboard.routes import Dashboard
from control_plane.report.documents import sweep_document, tune_document, verify_document
from control_plane.spec.prices import Pricing
from control_plane.triton.repository import Repository, bundled_root
from tests.support import results
from tests.support.commands import headway
from tests.support.usage import COMMANDS

PINNED = Path(__file__).with_name("interface.txt")


def flags():
    for name, command in COMMANDS.items():
        yield from (
            f"flag {name} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts)
        )


def routes():
    for methods, path, _ in http_routes([*Dashboard(None).routes(), *BatchApi(None, None).routes()]):
        if not path.endswith((".js", ".css")):
            yield from (f"route {method} {path}" for method in methods.split())


def protos():
    for method in SERVICE.methods:
        answer = "stream " * method.server_streaming + method.output_type.name
        yield f"rpc {method.name} {method.input_type.name} {answer}"
    for message in SERVICE.file.message_types_by_name.values():
        for field in message.fields:
            kind = field.message_type.name if field.message_type else field.type
            yield f"field {message.name}.{field.name} {field.number} {kind}{' repeated' * field.is_repeated}"


def tensors():
    repository = Repository(bundled_root())
    for model in ("chat", "embed", "rerank", "transcribe"):
        config = repository.config(model)
        yield from (
            f"tensor {model} {each.name} {each.data_type} {list(each.dims)}"
            for each in (*config.input, *config.output)
        )


def json_fields():
    samples = PINNED.with_name("samples")
    simulate = ["--profile=a100-7b", "--sla=chat", "--policy=sarathi", "--requests=50", "--rate=1"]
    documents = {
        "tune": tune_document(results.tune_result(Path()), Pricing()),
        "verify": verify_document(results.verify_result(Path())),
        "sweep": sweep_document(results.sweep_result(Path()), Pricing(), Path("sweep.csv")),
        "simulate": json.loads(headway("simulate", "--json", *simulate).stdout)["policies"][0],
        "workload": json.loads(headway("workload", "--json", samples / "trace.csv").stdout),
    }
    for name, document in documents.items():
        yield from (f"json {name} {key}" for key in document)


def stored_imports():
    """What a stored `model.py` may import. These modules load only inside Triton, so they are parsed."""
    for path in Path(engine.__file__).parent.glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield f"import {engine.__name__}.{path.stem} {node.name}"


def names():
    return {line for each in (flags, routes, protos, tensors, json_fields, stored_imports) for line in each()}


def test_no_public_name_is_lost_and_each_new_one_is_pinned():
    pinned, now = set(PINNED.read_text().splitlines()), names()
    assert not pinned - now, "this would break users"
    assert not now - pinned, "add these to interface.txt"


if __name__ == "__main__":
    kept = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*kept, *names()})))
