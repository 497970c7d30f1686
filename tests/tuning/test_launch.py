import shlex

import pytest

from control_plane.errors import BadInput
from control_plane.tuning.launch import SEQUENCES_FLAG, TOKENS_FLAG, Launch

VLLM = (
    "env HF_TOKEN=hf_1 vllm serve M \\\n --max_num_seqs=8 --host 0.0.0.0 "
    "--api-key sk-1 --seed -1 --port={port} --eager"
)


def test_flags_replace_the_commands_own_and_it_listens_on_loopback():
    launch = Launch.parse(VLLM, {})
    assert (launch.is_vllm, launch.number(SEQUENCES_FLAG), launch.value("--api-key")) == (True, 8, "sk-1")
    flags = ((SEQUENCES_FLAG, "64"), ("--seed", "2"), ("--eager", "absent"), ("--async", "present"))
    assert shlex.join(launch.with_flags(flags).on_loopback(7)) == (
        "env HF_TOKEN=hf_1 vllm serve M --api-key sk-1 --port=7 "
        "--max-num-seqs 64 --seed 2 --async --host 127.0.0.1"
    )
    assert Launch.parse("env serve -p {port}", {}).on_loopback(7) == ["env", "serve", "-p", "7"]


def test_a_report_shows_no_secret_and_a_shell_would_read_it_as_it_ran():
    shown = Launch.parse(f"{VLLM} --max-num-batched-tokens 8K --template '$(a); b'", {}).shown(80)
    assert "hf_1" not in shown and "sk-1" not in shown
    assert shlex.split(shown)[-4:] == [TOKENS_FLAG, "8K", "--template", "$(a); b"]


def test_only_the_flags_that_cannot_be_simulated_need_a_start_each():
    choices = {"max-num-batched-tokens": ("512", "2K"), "dtype": ("a", "b", "a"), "-tp": ("2",)}
    launch = Launch.parse(VLLM, choices)
    assert launch.numbers_for(TOKENS_FLAG) == (512, 2048)
    assert launch.combinations() == [(("--dtype", one), ("-tp", "2")) for one in "ab"]


@pytest.mark.parametrize(
    ("command", "choices", "words"),
    [
        ("", {}, "write {port}"),
        ("env serve", {}, "write {port}"),
        ("env 'serve {port}", {}, "no closing quotation"),
        ("A=1 env {port}", {}, "without a shell"),
        ("env {port} > log", {}, "without a shell"),
        ("no-such-program {port}", {}, "no program"),
        ("env {port}", {"host": ("0.0.0.0",)}, "not a flag that can be tuned"),
        ("env {port}", dict.fromkeys("abcde", ("1", "2")), "32 combinations"),
    ],
)
def test_a_bad_command_is_refused_with_its_cause(command, choices, words):
    with pytest.raises(BadInput) as raised:
        Launch.parse(command, choices)
    assert words in str(raised.value)
