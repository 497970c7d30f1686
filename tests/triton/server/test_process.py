import contextlib
import json
import signal
import socket
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from control_plane.errors import HeadwayError
from control_plane.triton.configs import set_parameters
from control_plane.triton.server.host import Host, require, reserve_port
from control_plane.triton.server.process import Ports, TritonServer
from tests.support.clients import eventually
from tests.support.commands import (
    assert_refused,
    descendants,
    headway,
    process_of,
    read_until,
    start,
    wait_until_gone,
)
from tests.support.gateway import fetch
from tests.support.models import BROKEN, add_python_model
from tests.support.programs import reserved_ports


def test_it_listens_on_loopback_only(triton):
    listening = {
        connection.laddr
        for process in (process_of(triton), *process_of(triton).children())
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert {triton.ports.http, triton.ports.grpc, triton.ports.metrics} <= {port for _, port in listening}
    assert {host.removeprefix("::ffff:") for host, _ in listening} == {"127.0.0.1"}


def test_a_bad_setting_is_named_when_a_model_fails_to_load(triton, tiny_repository):
    config = tiny_repository.config("chat")
    set_parameters(config, kv_cache_size="lots")
    with pytest.raises(HeadwayError, match=r"'chat' failed to load: .*kv_cache_size: 'lots' is not a size"):
        triton.load("chat", config)


def shared_memory_of(process):
    """What the stubs of its Triton have mapped."""
    with contextlib.suppress(psutil.Error):
        mapped = (Path(each.path) for child in descendants(process) for each in child.memory_maps())
        return {path for path in mapped if path.match("/dev/shm/headway-*")}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_triton_never_outlives_headway(own_repository, tmp_path, how):
    earlier = own_repository.tuned_path("chat", "chat")
    earlier.parent.mkdir()
    earlier.write_text("# an earlier result\n")
    with start("tune", "--sla", "chat", "--model", "chat", cwd=tmp_path) as process:
        read_until(process, "profiling")
        regions = eventually(lambda: shared_memory_of(process))
        children = descendants(process)
        process.send_signal(how)
        errors = process.stderr.read()
    wait_until_gone(children)
    assert process.returncode != 0 and "Traceback" not in errors
    assert earlier.read_text() == "# an earlier result\n"
    assert not any(region.exists() for region in regions)


def take(port):
    return socket.create_server(("127.0.0.1", port))


@pytest.mark.parametrize("service", ["http", "grpc", "metrics"])
def test_a_named_port_that_is_in_use_is_an_error(service):
    ports = reserved_ports()
    with take(port := getattr(ports, service)), pytest.raises(HeadwayError, match=f"{port}' already in use"):
        TritonServer(None, ports=ports).start()


@pytest.mark.parametrize("service", ["http", "grpc", "metrics"])
def test_a_port_that_is_taken_after_it_was_picked_is_replaced(service, monkeypatch):
    reserve, taken = Ports.reserve, []

    def lose_the_first(stack):
        ports = reserve(stack)
        if not taken:
            taken.append(take(getattr(ports, service)))
        return ports

    monkeypatch.setattr(Ports, "reserve", lose_the_first)
    with TritonServer(None) as server, taken[0]:
        assert getattr(server.ports, service) != taken[0].getsockname()[1]
        assert server.version and fetch(f"http://{server.http_address}/v2/health/live").status == 200
        server.stop(at_once=True)


def test_a_named_binary_is_the_one_started_and_its_last_words_are_shown(tmp_path):
    binary = tmp_path / "tritonserver"
    binary.write_text("#!/bin/sh\necho 'error: libfoo.so is missing'\nexit 7\n")
    binary.chmod(0o755)
    assert_refused(headway("doctor", "--triton-binary", binary, cwd=tmp_path), 1, "status 7", "libfoo.so")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"numpy": "2.1.0"}, "numpy<2"),
        ({"libpython": None}, "shared libpython is not found"),
        ({"libc": ("glibc", "2.31")}, "glibc 2.35 or later"),
        ({"libc": ("", "")}, "not glibc"),
        ({"system": "Darwin"}, "only on Linux"),
        ({"python": "3.13"}, "3.11 or 3.12"),
        ({"triton_files": None}, "nvidia-pytriton"),
    ],
)
def test_an_unfit_machine_is_told_why(fault, words):
    with pytest.raises(HeadwayError, match=words):
        require(replace(Host.inspect(), **fault).checks())


def test_doctor_passes_here_and_writes_nothing(tmp_path):
    result = headway("doctor", "--json", cwd=tmp_path)
    assert result.returncode == 0 and json.loads(result.stdout)["ok"]
    assert not any(tmp_path.iterdir())


def test_doctor_shows_a_models_own_error(tmp_path):
    add_python_model(tmp_path, "broken", BROKEN)
    assert_refused(headway("doctor", "--repository", tmp_path), 1, "broken", "the lookup table is missing")


def test_the_kernel_hands_a_reserved_port_to_nobody():
    with contextlib.ExitStack() as stack:
        ports = [reserve_port(stack) for _ in range(200)]
        ports += [stack.enter_context(take(0)).getsockname()[1] for _ in range(400)]
    assert len(set(ports)) == 600
