import pytest

from control_plane.errors import BadInput
from control_plane.model_contract.error_tags import ErrorTag, split_tag, tagged
from control_plane.model_contract.sampling import parse_sampling


@pytest.mark.parametrize("tag", ErrorTag)
def test_a_tag_is_found_behind_any_prefix(tag):
    assert split_tag("in ensemble 'a', " + tagged("no", tag)) == ("in ensemble 'a', no", tag)


@pytest.mark.parametrize("text", [tagged("x", ErrorTag.TOO_LONG), tagged("x" * 200, ErrorTag.QUEUE_FULL)])
def test_a_users_quoted_text_is_no_tag(text):
    with pytest.raises(BadInput) as refusal:
        parse_sampling({"temperature": text})
    assert split_tag(str(refusal.value)) == (str(refusal.value), None)
