import os
import subprocess

from control_plane.processes import Child
from control_plane.triton.server.process import cause_in, following
from tests.support.clients import eventually


def test_a_gpu_out_of_memory_is_a_cause_and_the_usual_complaints_are_not():
    usual = "E1226 07:00:00.0 1 cuda.cc:1] CUDA driver version is insufficient\n"
    assert cause_in(usual) == "it printed nothing"
    assert cause_in(f"CUDA out of memory\n{usual}") == "CUDA out of memory"


def test_a_log_is_followed_in_whole_lines_to_its_end():
    lines, script = [], r"printf 'first\nsec'; read line; printf ond"
    with Child(["sh", "-c", script], stdin=subprocess.PIPE) as child, following(child, lines.append):
        eventually(lambda: lines == ["first"])
        child.communicate(b"\n")
    assert lines == ["first", "second"]


def test_only_the_end_of_a_long_log_takes_space():
    script = "head -c 100000000 /dev/zero; echo; echo last words; read line"
    with Child(["sh", "-c", script], stdin=subprocess.PIPE) as child:
        eventually(lambda: child.output_end > 10**8 and child.last_line() == "last words")
        eventually(lambda: os.fstat(child._log.fileno()).st_blocks * 512 < 2 * 10**7)
        assert len(child.output()) < 5 * 10**6
