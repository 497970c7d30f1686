import pytest

from control_plane.errors import BadInput
from control_plane.spec.mix import load_sla_mix


@pytest.mark.parametrize(
    "written", [["chat:30", "documents:70"], ["Chat: 30%", "documents:70 %"], ["chat:.3", "documents:.7"]]
)
def test_shares_are_proportions(written):
    sla_mix = load_sla_mix(written)
    mix = sla_mix.mix("embed", streaming=False)
    assert sla_mix.name == "mixed"
    assert [(each.name, each.share) for each in mix.classes] == [("chat", 0.3), ("documents", 0.7)]
    assert (mix.full_sample, mix.first_output_s, mix.max_batch_delay_s) == (1000, 0.5, 0.1)


def test_one_sla_keeps_its_name_and_several_without_shares_are_equal():
    assert load_sla_mix(["chat:30"]).name == "chat"
    assert [share for _, share in load_sla_mix(["chat", "analytics"]).shares] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (["chat:0", "documents:1"], "at least 0.1%"),
        (["chat:-1", "documents:2"], "at least 0.1%"),
        (["chat:1.2.3"], "not a share"),
        (["chat:1", "CHAT:2"], "twice"),
    ],
)
def test_bad_shares_are_refused(written, words):
    with pytest.raises(BadInput, match=words):
        load_sla_mix(written)
