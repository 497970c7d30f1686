import pytest

from tests.support.foreign import PATIENT_SLA


@pytest.fixture
def root(tmp_path):
    """An empty repository, in a folder with an SLA that no machine is too slow for."""
    (tmp_path / "patient.yaml").write_text(PATIENT_SLA)
    (tmp_path / "model_repository").mkdir()
    return tmp_path / "model_repository"
