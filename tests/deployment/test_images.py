"""What can be checked of the images without a Docker engine, and the whole of it with one."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest

from control_plane.spec.gateway import load_gateway
from control_plane.triton.server.host import Host
from tests.support.certificates import make_certificate
from tests.support.commands import read_until
from tests.support.gateway import fetch
from tests.support.monitoring import DOCKER, MONITORING
from tests.support.programs import program, reserved_ports
from tests.support.usage import parse_command

KEYS = {"HEADWAY_ADMIN_KEY": "admin", "HEADWAY_KEY": "tenant"}


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_the_compose_file_is_valid_and_keeps_triton_private(files, monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(name, key)
    command = [program("docker-compose"), *(f"--file={DOCKER / each}" for each in files)]
    services = json.loads(subprocess.check_output([*command, "config", "--format=json"]))["services"]
    assert services.keys() == {"triton", "gateway", "valkey", "prometheus", "grafana"}
    published = {
        name: {each["host_ip"] for each in service["ports"]}
        for name, service in services.items()
        if "ports" in service
    }
    assert published == {"gateway": {"127.0.0.1"}, "grafana": {"127.0.0.1"}}
    assert int(services["triton"]["shm_size"]) >= 2**30
    assert bool(services["triton"].get("deploy")) == (len(files) == 2)
    for service in services.values():
        assert all(
            Path(each["source"]).exists() for each in service.get("volumes", []) if each["type"] == "bind"
        )
        if build := service.get("build"):
            text = (Path(build["context"]) / build["dockerfile"]).read_text()
            assert re.search(r"^USER 1000", text, re.MULTILINE) and "\nHEALTHCHECK" in text
            assert parse_command(*service["command"])["host"] == "0.0.0.0"
        else:
            assert service["user"] not in ("0", "root") and service["healthcheck"]
    assert load_gateway(DOCKER / "settings/gateway.yaml", []).file.tenants


def test_compose_can_put_vllm_in_tritons_place(monkeypatch):
    for name, value in (KEYS | {"VLLM_MODEL": "acme/large"}).items():
        monkeypatch.setenv(name, value)
    files = [f"--file={DOCKER / each}" for each in ("compose.yaml", "compose.vllm.yaml")]
    command = [program("docker-compose"), *files, "config", "--format=json"]
    services = json.loads(subprocess.check_output(command))["services"]
    assert services.keys() == {"vllm", "gateway", "valkey", "prometheus", "grafana"}
    assert services["vllm"]["command"][0] == "acme/large" and "ports" not in services["vllm"]
    options = parse_command(*services["gateway"]["command"])
    assert list(options["url"]) == ["http://vllm:8000/v1"] and not options["triton"]


def test_the_engines_install_step_keeps_the_packages_of_an_image_that_has_vllm(tmp_path):
    for name, version in (("vllm", "0.32.0"), ("tokenizers", "0.20.1"), ("NumPy", "2.3.5")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    script = "import install; print(*install.engine_requirements(['av~=18.1', 'tokenizers~=0.23.3']))"
    environment = {
        "PYTHONPATH": f"{tmp_path}:{DOCKER}",
        "TMPDIR": str(tmp_path),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    flag, pins, *wanted = subprocess.check_output(
        [sys.executable, "-S", "-c", script], env=environment, text=True
    ).split()
    assert (flag, wanted) == ("--constraint", ["av~=18.1"])
    assert set(Path(pins).read_text().split()) == {"vllm==0.32.0", "tokenizers==0.20.1", "numpy==2.3.5"}


def test_prometheus_accepts_its_config_and_the_alerts():
    said = subprocess.check_output([program("promtool"), "check", "config", MONITORING / "prometheus.yml"])
    assert b"13 rules found" in said


def test_the_install_steps_give_a_gateway_without_torch_that_serves_over_tls_on_python_312(
    tiny_repository, tmp_path
):
    """One environment takes both images' steps, and the embedded Triton stands in for the container's."""
    subprocess.run([program("python3.12"), "-m", "venv", tmp_path / "venv"], check=True)
    python, headway = (tmp_path / "venv/bin" / name for name in ("python", "headway"))
    subprocess.run([python, DOCKER / "install.py", "gateway"], check=True)
    site = next(tmp_path.glob("venv/lib/python3.12/site-packages"))
    assert not [each for name in ("torch", "transformers", "onnx*", "pytriton") for each in site.glob(name)]
    subprocess.run(
        [
            python,
            "-c",
            "import control_plane.api.methods, control_plane.api.service, "
            "control_plane.tuning.commands.what_if",
        ],
        check=True,
        cwd=tmp_path,
    )
    subprocess.run([python, DOCKER / "install.py", "engine"], check=True)
    for name in ("pytriton", "nvidia_pytriton.libs"):
        (site / name).symlink_to(Host.inspect().triton_files.parent.with_name(name))

    (inner, inner_key), (outer, outer_key) = (
        make_certificate(tmp_path, each) for each in ("triton", "127.0.0.1")
    )
    environment = os.environ | KEYS | {"HEADWAY_TRITON_CA": str(inner), "HEADWAY_CA": str(outer)}
    environment.pop("PYTHONPATH", None)
    replica, gateway = reserved_ports(), reserved_ports()
    with ExitStack() as stack:

        def start(command, ports, *flags):
            flags += (
                f"--http-port={ports.http}",
                f"--grpc-port={ports.grpc}",
                f"--metrics-port={ports.metrics}",
            )
            process = subprocess.Popen(
                [headway, command, f"--repository={tiny_repository.root}", *flags],
                stderr=subprocess.PIPE,
                text=True,
                env=environment,
                cwd=tmp_path,
            )
            stack.callback(stack.enter_context(process).terminate)
            read_until(process, "] serving ")

        start(
            "replica",
            replica,
            f"--tls-cert={inner}",
            f"--tls-key={inner_key}",
            "--tls-name=triton",
            "--ready-file=ready",
        )
        assert (tmp_path / "ready").exists()
        start(
            "serve",
            gateway,
            f"--triton=grpcs://triton@127.0.0.1:{replica.grpc}",
            f"--tls-cert={outer}",
            f"--tls-key={outer_key}",
            "--state=.",
        )
        trusting = ssl.create_default_context(cafile=outer)
        for route, body, field in (
            ("completions", {"model": "chat", "prompt": "a bus", "max_tokens": 3}, "choices"),
            ("embeddings", {"model": "embed", "input": "a bus"}, "data"),
        ):
            url = f"https://127.0.0.1:{gateway.http}/v1/{route}"
            assert (
                len(
                    json.load(urllib.request.urlopen(url, json.dumps(body).encode(), context=trusting))[field]
                )
                == 1
            )
        status = subprocess.check_output(
            [headway, "status", f"--server=grpcs://127.0.0.1:{gateway.grpc}"], env=environment, text=True
        )
        assert f"127.0.0.1:{replica.grpc}: up" in status
    assert not (tmp_path / "ready").exists()


def has_docker_engine():
    return (
        shutil.which("docker")
        and subprocess.run(["docker", "info"], capture_output=True, check=False).returncode == 0
    )


@pytest.mark.docker
@pytest.mark.timeout(3600)
def test_the_images_build_and_serve_on_the_containers_own_triton():
    if not has_docker_engine():
        pytest.skip("it needs a Docker engine")
    compose = ["docker", "compose", "--project-name=headway-test", f"--file={DOCKER / 'compose.yaml'}"]
    run = {"check": True, "env": os.environ | KEYS}
    try:
        subprocess.run([*compose, "up", "--build", "--wait"], **run)
        answer = fetch(
            "http://127.0.0.1:8000/v1/embeddings", {"model": "embed", "input": "a bus"}, key="tenant"
        )
        assert len(answer.json()["data"][0]["embedding"]) == 384
        doctor = subprocess.run(
            [*compose, "exec", "-T", "triton", "headway", "doctor", "--model=embed"],
            capture_output=True,
            **run,
        )
        assert b"/opt/tritonserver/bin/tritonserver" in doctor.stdout
    finally:
        subprocess.run([*compose, "down", "--volumes"], **run)
