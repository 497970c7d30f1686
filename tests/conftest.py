import fcntl
import os
import shutil
import signal

import pytest
from hypothesis import settings

from control_plane.triton.repository import Repository, lay_out_bundled
from control_plane.triton.server.process import TritonServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
SLOWEST = {
    f"test_{name}.py"
    for name in ("real_checkpoints", "any_model", "tune_command", "planner", "sweep", "images", "rollouts")
}


def pytest_collection_modifyitems(config, items):
    """The slowest files go first, so that the test processes end together."""
    if config.option.markexpr != "vllm":
        items[:] = [item for item in items if not item.get_closest_marker("vllm")]
    items.sort(key=lambda item: item.path.name not in SLOWEST)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """Fills a named folder once for all the test processes."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def folder(name, fill):
        with (shared / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (done := shared / f"{name}.done").exists():
                shutil.rmtree(shared / name, ignore_errors=True)
                (shared / name).mkdir()
                fill(shared / name)
                done.touch()
        return shared / name

    return folder


def checkpoint_fixture(kind):
    def save(folder):
        from tests.support import checkpoints

        getattr(checkpoints, f"save_{kind}")(folder)

    return pytest.fixture(lambda made_once: made_once(kind, save), scope="session", name=f"tiny_{kind}")


tiny_llama, tiny_bert, tiny_reranker, tiny_whisper, tiny_resnet = map(
    checkpoint_fixture, ("llama", "bert", "reranker", "whisper", "resnet")
)


@pytest.fixture(scope="session")
def tiny_gguf(made_once):
    from tests.support.llama_cpp import save_gguf

    return made_once("gguf", lambda folder: save_gguf(folder / "tiny.gguf")) / "tiny.gguf"


@pytest.fixture(scope="session")
def reference(tiny_llama):
    from tests.support.checkpoints import ReferenceLlm

    return ReferenceLlm(tiny_llama)


@pytest.fixture(scope="session")
def tiny_repository(made_once, tiny_llama, tiny_bert):
    """`chat` and `embed` with tiny weights. Tests that change a repository take `own_repository`."""

    def export(folder):
        from tests.support.checkpoints import export_here

        lay_out_bundled(folder / "model_repository")
        for model, checkpoint in (("chat", tiny_llama), ("embed", tiny_bert)):
            export_here(Repository(folder / "model_repository"), model, checkpoint)

    return Repository(made_once("tiny", export) / "model_repository")


@pytest.fixture(scope="session")
def media_repository(made_once, tiny_repository, tiny_reranker, tiny_whisper, tiny_resnet):
    """Also `rerank`, `transcribe` and `resnet`. Tests that change it take a copy."""

    def export(folder):
        from tests.support.checkpoints import export_here

        repository = Repository(shutil.copytree(tiny_repository.root, folder / "model_repository"))
        export_here(repository, "rerank", tiny_reranker)
        export_here(repository, "transcribe", tiny_whisper)
        export_here(repository, "resnet", tiny_resnet)

    return Repository(made_once("media", export) / "model_repository")


@pytest.fixture
def own_repository(tiny_repository, tmp_path):
    return Repository(shutil.copytree(tiny_repository.root, tmp_path / "model_repository"))


@pytest.fixture(scope="module")
def triton(tiny_repository):
    with TritonServer(tiny_repository.root) as server:
        yield server
        server.stop(at_once=True)
