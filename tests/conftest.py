import shutil

import pytest
from hypothesis import settings

from control_plane.export.install import export_model
from control_plane.triton.repository import Repository, lay_out_bundled
from control_plane.triton.server import TritonServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.checkpoints import save_llama

    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    from tests.support.checkpoints import save_bert

    return save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def reference(tiny_llama):
    from tests.support.checkpoints import ReferenceLlm

    return ReferenceLlm(tiny_llama)


@pytest.fixture(scope="session")
def tiny_repository(tmp_path_factory, tiny_llama, tiny_bert):
    """The bundled models with tiny weights. Tests that change a repository take `own_repository`."""
    root = tmp_path_factory.mktemp("tiny") / "model_repository"
    lay_out_bundled(root)
    repository = Repository(root)
    export_model(repository, "chat", str(tiny_llama), print)
    export_model(repository, "embed", str(tiny_bert), print)
    return repository


@pytest.fixture
def own_repository(tiny_repository, tmp_path):
    return Repository(shutil.copytree(tiny_repository.root, tmp_path / "model_repository"))


@pytest.fixture(scope="module")
def triton(tiny_repository):
    with TritonServer(tiny_repository.root) as server:
        yield server
