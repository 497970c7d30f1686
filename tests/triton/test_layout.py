import pytest

from control_plane.triton.repository import Repository
from tests.support.repositories import add_chain, add_model


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("top/config.pbtxt", "top/1/config.pbtxt", "top/config.pbtxt is missing, and one lies in 1/"),
        ("top/config.pbtxt", "top/config.pbtxt.txt", "top/config.pbtxt.txt lies in its place"),
        ("top/config.pbtxt", "elsewhere", "top/config.pbtxt is missing, and there is no model file"),
        ("top/1", "elsewhere", "create top/1/"),
        ("member/config.pbtxt", "member/Config.pbtx", "member/Config.pbtx lies in its place"),
        ("member/1", "member/v1", "move member/v1/model.py into member/1/"),
        ("member/1/model.py", "member/model.py", "member/1/model.py is missing: move member/model.py"),
    ],
)
def test_a_misplaced_file_of_a_model_or_its_member_is_named(tmp_path, right, wrong, words):
    add_chain(tmp_path, "top", "member")
    add_model(tmp_path, "member")
    assert Repository(tmp_path).load_fault("top") is None
    (tmp_path / right).rename(tmp_path / wrong)
    assert words in Repository(tmp_path).load_fault("top")
