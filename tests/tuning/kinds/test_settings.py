import pytest

from control_plane.tuning.kinds.batcher.settings import BatchSettings, Layout, StageSettings


def settings(batches, instances=1):
    return BatchSettings((StageSettings("m", Layout(instances, 0), "", 4, batches),))


@pytest.mark.parametrize("batches", [False, True])
def test_the_settings_that_a_result_prints_can_be_given_back(batches):
    described = settings(batches, instances=2).describe()
    assert (
        settings(False).changed({key: str(value) for key, value in described.items()}).describe() == described
    )


def test_a_batch_size_alone_asks_for_a_batcher():
    assert settings(False).changed({"max_batch_size": "4"}).stages[0].batches
