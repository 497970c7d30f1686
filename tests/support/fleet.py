"""Fixtures for tests that need replicas of their own, which a folder's conftest.py imports."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from control_plane.triton.server.process import TritonServer
from tests.support import models
from tests.support.gateway import serving
from tests.support.programs import reserved_ports

LOADED = ("chat", "sleeper", "holder")


@pytest.fixture(scope="session")
def root(tiny_repository, tmp_path_factory):
    root = shutil.copytree(tiny_repository.root, tmp_path_factory.mktemp("fleet") / "models")
    models.add_python_model(root, "sleeper", models.CONFIGURABLE, rows=4, more="dynamic_batching {}")
    models.add_python_model(root, "holder", models.HOLDER, config=models.HOLDER_CONFIG)
    return root


@contextmanager
def replica(root, loaded=LOADED, ports=None):
    """Its ports stay reserved, so that a test can start another on them."""
    server = TritonServer(root, ports=ports or reserved_ports())
    server.start()
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(server.load, loaded))
        yield server
    finally:
        server.stop(at_once=True)


@pytest.fixture(scope="session")
def start_replica(root):
    return lambda *arguments: replica(root, *arguments)


@pytest.fixture(scope="module")
def pair(start_replica):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        yield list(pool.map(lambda _: stack.enter_context(start_replica()), range(2)))


@pytest.fixture(scope="session")
def in_front_of(root, tmp_path_factory):
    def start(servers, config=None, *arguments, state=None):
        folder = tmp_path_factory.mktemp("gateway")
        where = [f"--triton={each.grpc_address}" for each in servers]
        where += [f"--triton-metrics={each.metrics_url}" for each in servers]
        return serving(
            folder, *where, "--repository", root, "--state", state or folder, *arguments, config=config
        )

    return start


@pytest.fixture(scope="session")
def traffic():
    @contextmanager
    def callers(gateway, count=3, **headers):
        """Yields the statuses so far, of callers that each ask `sleeper` again and again."""
        statuses, stop = [], threading.Event()

        def call():
            while not stop.wait(0.02):
                statuses.append(
                    gateway.request("/v2/models/sleeper/generate", {"seconds": 0.0}, **headers).status
                )

        with ThreadPoolExecutor(count) as pool:
            calling = [pool.submit(call) for _ in range(count)]
            try:
                yield statuses
            finally:
                stop.set()
        for each in calling:
            each.result()

    return callers
