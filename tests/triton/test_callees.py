"""Which models a model calls, as far as its files show."""

import pytest

from control_plane.errors import BadInput
from control_plane.triton.repository import Repository
from tests.support.repositories import add_caller, add_chain, add_model


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


@pytest.fixture
def repository(tmp_path):
    for name in ("ocr_en", "ocr_de", "caller_core", "other"):
        add_model(tmp_path, name)
    return Repository(tmp_path)


@pytest.mark.parametrize(
    ("callee", "more", "callees"),
    [
        ('"ocr_en"', parameter("note", "other"), ["ocr_en"]),
        ('"ocr_en" if request else "other"', "", ["ocr_en", "other"]),
        ('f"ocr_{self.language}"', "", ["ocr_de", "ocr_en"]),
        ('"ocr_%s" % self.language', "", ["ocr_de", "ocr_en"]),
        ('self.name + "_core"', "", ["caller_core"]),
        ("self.target", parameter("target", "other"), ["other"]),
        ('f"ocr_{self.language}"', parameter("callees", "ocr_de, other"), ["ocr_de", "other"]),
    ],
)
def test_each_way_to_name_a_callee(repository, callee, more, callees):
    add_caller(repository.root, "caller", callee, more)
    assert repository.callees("caller") == callees and not repository.callee_warnings("caller")


def test_a_name_may_be_in_a_settings_file_but_not_in_a_vocabulary(repository):
    add_caller(repository.root, "caller", "self.target")
    (repository.root / "caller/1/settings.yaml").write_text("target: ocr_de")
    (repository.root / "caller/1/vocab.txt").write_text("other")
    assert repository.callees("caller") == ["ocr_de"]


@pytest.mark.parametrize(
    ("callee", "words"), [("self.target", "`callees` parameter"), ('"ocr_eng"', "did you mean 'ocr_en'")]
)
def test_a_callee_that_cannot_be_found_is_a_warning(repository, callee, words):
    add_caller(repository.root, "caller", callee)
    (warning,) = repository.callee_warnings("caller")
    assert words in warning and repository.with_dependencies(["caller"]) == ["caller"]


def test_calls_are_followed_through_ensembles_and_cycles(repository):
    add_chain(repository.root, "top", "first")
    add_caller(repository.root, "first", '"inner"')
    add_chain(repository.root, "inner", "other", "last")
    add_caller(repository.root, "last", '"first"')
    assert repository.with_dependencies(["top"]) == ["other", "last", "inner", "first", "top"]
    assert repository.with_dependencies(["top"], bls=False) == ["first", "top"]


def test_an_absent_member_is_named_with_its_ensemble(repository):
    add_chain(repository.root, "top", "othr")
    with pytest.raises(BadInput, match=r"'top' calls 'othr'.*did you mean 'other'"):
        repository.with_dependencies(["top"])


def test_the_tuned_configs_of_nested_members_go_with_their_ensemble(repository):
    add_chain(repository.root, "top", "inner")
    add_chain(repository.root, "inner", "other")
    for name in ("top", "other"):
        repository.tuned_path(name, "chat").parent.mkdir()
        repository.tuned_path(name, "chat").write_text((repository.root / name / "config.pbtxt").read_text())
    assert list(repository.tuned_configs("top", "chat")) == ["other", "top"]
