from concurrent.futures import ThreadPoolExecutor

import pytest

from control_plane.errors import BadInput
from control_plane.triton.configs import set_instance_count, set_parameters
from control_plane.triton.repository import Repository
from control_plane.triton.server.process import TritonServer
from tests.support.clients import eventually
from tests.support.commands import process_of
from tests.support.models import SLEEPER, add_python_model

READS_TEXT = """
    def initialize(self, arguments):
        with open(pb_utils.get_model_dir() + "/words.txt") as file:
            print(file.read(), flush=True)
"""


def test_a_reload_is_never_taken_for_a_death_and_a_death_is_found(tmp_path):
    def reload():
        config = Repository(tmp_path).config("sleeper")
        for count, note in [(2, "a"), (1, "a"), (2, "b"), (1, "c")]:
            set_instance_count(config, count)
            set_parameters(config, note=note)
            server.load("sleeper", config)
        server.unload("sleeper")
        server.load("sleeper")

    add_python_model(tmp_path, "sleeper")
    with TritonServer(tmp_path) as server, ThreadPoolExecutor() as pool:
        server.load("sleeper")
        reloading = pool.submit(reload)
        while not reloading.done():
            assert server.healthy
        reloading.result()
        assert server.healthy
        for stub in process_of(server).children():
            stub.kill()
        eventually(lambda: not server.healthy)
        server.stop(at_once=True)


def test_a_model_reads_and_prints_utf8_by_default(tmp_path):
    add_python_model(tmp_path, "reader", SLEEPER + READS_TEXT)
    (tmp_path / "reader/1/words.txt").write_text("naïve café", encoding="utf-8")
    with TritonServer(tmp_path) as server:
        server.load("reader")
        assert "naïve café" in server.log()
        server.stop(at_once=True)


def test_an_empty_tuned_config_is_refused(tmp_path):
    add_python_model(tmp_path, "sleeper")
    (tmp_path / "sleeper/configs").mkdir()
    (tmp_path / "sleeper/configs/chat.pbtxt").write_text("# cut short\n")
    with pytest.raises(BadInput, match="is empty"):
        Repository(tmp_path).config("sleeper", "chat")
