import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from control_plane.triton.configs import config_text, set_parameters
from control_plane.triton.repository import Repository
from control_plane.triton.server.process import TritonServer
from tests.support import models
from tests.support.clients import eventually
from tests.support.gateway import serving

ENSEMBLE = """
platform: "ensemble"
max_batch_size: 1
input [{ name: "in" data_type: TYPE_FP32 dims: [-1] }]
output [{ name: "out" data_type: TYPE_FP32 dims: [-1] }]
ensemble_scheduling { step [{
  model_name: "sleeper" model_version: -1
  input_map { key: "seconds" value: "in" } output_map { key: "slept" value: "out" }
}] }
"""


@pytest.fixture(scope="session")
def backend(tiny_repository, tmp_path_factory):
    """One Triton, with Headway's models and some of a user's, for the gateways of many tests."""
    root = shutil.copytree(tiny_repository.root, tmp_path_factory.mktemp("backend") / "models")
    shutil.copytree(root / "chat", root / "chat_short")
    config = root / "chat_short/config.pbtxt"
    config.write_text(config.read_text().replace('"4096"', '"64"'))
    shutil.copytree(root / "chat", root / "chat_tight")
    tight = Repository(root).config("chat")
    set_parameters(tight, max_running_requests=1, kv_cache_size="2010 tokens")
    (root / "chat_tight/config.pbtxt").write_text(config_text(tight))
    shutil.copytree(root / "chat", root / "text_only")
    lines = (root / "chat/config.pbtxt").read_text().splitlines()
    (root / "text_only/config.pbtxt").write_text("\n".join(line for line in lines if "input_ids" not in line))
    models.add_python_model(root, "sleeper")
    models.add_python_model(root, "spare")
    models.add_python_model(root, "echo", models.ECHO, config=models.ECHO_CONFIG)
    for name in ("holder", "spare_holder"):
        models.add_python_model(root, name, models.HOLDER, config=models.HOLDER_CONFIG)
    models.add_python_model(
        root, "stateful", more="sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    )
    models.add_python_model(root, "rowwise", models.ROWWISE, config=models.ROWWISE_CONFIG)
    pooling = models.ROWWISE.replace("x.cumsum(axis=1)", "x.sum(axis=0, keepdims=True)")
    models.add_python_model(root, "pooling", pooling, config=models.ROWWISE_CONFIG)
    levels = "dynamic_batching { priority_levels: 2 default_priority_level: 2 }"
    models.add_python_model(root, "levelled", rows=4, more=levels)
    (root / "chain/1").mkdir(parents=True)
    (root / "chain/config.pbtxt").write_text(ENSEMBLE)
    with TritonServer(root) as server, ThreadPoolExecutor(2) as pool:
        list(pool.map(server.load, set(Repository(root).ready_models(print)) - {"chain"}))
        server.load("chain")
        server.root = root
        yield server
        server.stop(at_once=True)


@pytest.fixture(scope="session")
def in_front(backend, tmp_path_factory):
    def start(config=None, *arguments):
        where = ["--triton", backend.grpc_address, "--triton-metrics", backend.metrics_url]
        return serving(
            tmp_path_factory.mktemp("gateway"),
            *where,
            "--repository",
            backend.root,
            "--state=.",
            "--no-feedback",
            *arguments,
            config=config,
        )

    return start


@pytest.fixture(scope="session")
def gateway(in_front):
    with in_front({"models": {"holder": {"max_in_flight": 1}}}) as started:
        yield started


class Holds:
    """Requests to the `holder` model, which stay in it until the test lets them go."""

    def __init__(self, folder, pool):
        self._folder, self._pool = folder, pool
        self._numbers = itertools.count()
        self.paths = []

    def path(self, released=False):
        self.paths.append(path := self._folder / f"hold-{next(self._numbers)}")
        if released:
            path.touch()
        return path

    def send(self, gateway, path, **headers):
        return self._pool.submit(
            gateway.request, "/v2/models/holder/generate", {"path": str(path)}, **headers
        )

    def occupy(self, gateway, **headers):
        answer = self.send(gateway, path := self.path(), **headers)
        eventually(path.with_suffix(".began").exists)
        return path, answer

    def queue(self, gateway, **headers):
        """One that waits in the gateway, and passes straight through the model."""
        before = gateway.metric("headway_queued_requests", model="holder")
        answer = self.send(gateway, self.path(released=True), **headers)
        eventually(lambda: gateway.metric("headway_queued_requests", model="holder") > before)
        return answer


@pytest.fixture
def holds(tmp_path):
    with ThreadPoolExecutor(32) as pool:
        yield (started := Holds(tmp_path, pool))
        for path in started.paths:
            path.touch()
