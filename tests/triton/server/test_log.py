from control_plane.triton.server.process import cause_in, following
from tests.support.clients import eventually


def test_a_gpu_out_of_memory_is_a_cause_and_the_usual_complaints_are_not():
    usual = "E1226 07:00:00.0 1 cuda.cc:1] CUDA driver version is insufficient\n"
    assert cause_in(usual) == "it printed nothing"
    assert cause_in(f"CUDA out of memory\n{usual}") == "CUDA out of memory"


def test_a_log_is_followed_in_whole_lines_to_its_end(tmp_path):
    lines = []
    with (tmp_path / "log").open("a+b", buffering=0) as log, following(log, lines.append):
        log.write(b"first\nsec")
        eventually(lambda: lines == ["first"])
        log.write(b"ond")
    assert lines == ["first", "second"]
