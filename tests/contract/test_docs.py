"""The manual's examples: requests and quick commands are run, files are read, and the rest is parsed."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from control_plane.spec.gateway import load_gateway
from control_plane.spec.prices import load_price_list
from control_plane.spec.sla import load_sla
from control_plane.spec.workload import load_workload
from tests.support.audio import audio_file, tone
from tests.support.commands import HEADWAY
from tests.support.gateway import serving
from tests.support.usage import COMMANDS, parse_command

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRACE = (Path(__file__).with_name("samples") / "trace.csv").read_text()


def blocks(language):
    return [
        each
        for page in PAGES
        for each in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
    ]


def commands(program):
    """A command goes on over indented lines."""
    found = [each for block in blocks("sh") for each in re.split(r"\n(?=\S)", block.replace("\\\n", " "))]
    return [
        each.strip().removeprefix(".venv/bin/")
        for each in found
        if re.match(rf"(\.venv/bin/)?{program} ", each)
    ]


def words(command):
    """Brackets mark what may be left out, and a redirection is the shell's."""
    command = command.partition(" > ")[0]
    return shlex.split(re.sub(r"\[(--[^\]]*|[A-Z]+=[^\]]*)\]", r"\1", command), comments=True)


def test_every_command_line_is_one_that_headway_and_make_take():
    assert len(commands("headway")) > 20
    for command in commands("headway"):
        assert parse_command(*words(command)[1:]), command
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    assert {words(command)[1] for command in commands("make")} <= targets


def test_every_settings_file_loads(tmp_path, monkeypatch):
    for name in ("premium", "search"):
        (tmp_path / f"{name}.yaml").write_text("ttft: 1s")
    (tmp_path / "requests.csv").write_text(TRACE)
    readers = {
        "attainment": load_sla,
        "arrivals": load_workload,
        "trace": load_workload,
        "dated": load_price_list,
    }
    for block in blocks("yaml"):
        for variable in re.findall(r"env:(\w+)", block):
            monkeypatch.setenv(variable, variable)
        (path := tmp_path / "example.yaml").write_text(block)
        keys = yaml.safe_load(block).keys()
        if "externalRules" not in keys:
            assert next(
                (readers[key] for key in keys if key in readers), lambda path: load_gateway(path, [])
            )(path)


def test_every_model_config_parses():
    configs = [text_format.Parse(block, ModelConfig()) for block in blocks("pbtxt")]
    assert configs and all(config.ListFields() for config in configs)


@pytest.fixture(scope="module")
def gateway(media_repository, tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("docs"), "--repository", media_repository.root, "--state=."
    ) as started:
        yield started


def test_every_request_and_quick_command_runs(gateway):
    (gateway.folder / "talk.mp3").write_bytes(audio_file(tone(1), "mp3"))
    (gateway.folder / "requests.csv").write_text(TRACE)
    for command in commands("curl"):
        script = command.replace("curl", "curl -sS --fail-with-body --noproxy '*'", 1).replace(
            "localhost:8000", gateway.http_address
        )
        done = subprocess.run(["bash", "-c", script], cwd=gateway.folder, capture_output=True, check=False)
        assert done.returncode == 0 and json.loads(done.stdout), (command, done.stdout)
    for command in (*commands("headway workload"), *commands("headway status")):
        server = [f"--server={gateway.grpc_address}"] * ("status" in command)
        assert subprocess.check_output([HEADWAY, *words(command)[1:], *server], cwd=gateway.folder)


def test_the_reference_has_every_command_flag_and_metric(gateway):
    reference = (ROOT / "docs/reference.md").read_text()
    for name, command in COMMANDS.items():
        (row,) = re.findall(rf"^\| \[?`{name}\b.*", reference, re.M)
        flags = {each.opts[0] for each in command.params if each.opts[0].startswith("--")}
        assert flags <= set(re.findall(r"--[\w-]+", reference)), row
    gateway.request("/v1/completions", {"model": "chat", "prompt": "a", "max_tokens": 2, "stream": True})
    names = {re.sub(r"^headway_|_(bucket|sum|count)$", "", each.name) for each in gateway.samples()}
    assert {name for name in names if not name.startswith("process_")} <= set(re.findall(r"\w+", reference))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
        assert not anchor or anchor in {
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        }, anchor


def test_every_source_path_in_the_guide_to_extending_exists():
    paths = re.findall(r"`(\w+/[\w/.]+)`", (ROOT / "docs/extending.md").read_text())
    assert len(paths) > 10
    assert [
        path for path in paths if not (ROOT / path).exists() and not (ROOT / "control_plane" / path).exists()
    ] == []


def test_every_file_that_the_architecture_names_exists():
    paths = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    sources = [
        str(path)
        for folder in ("control_plane", "model_repository")
        for path in (ROOT / folder).rglob("*.py")
    ]
    assert len(paths) > 40
    assert [path for path in paths if not any(source.endswith(f"/{path}") for source in sources)] == []
