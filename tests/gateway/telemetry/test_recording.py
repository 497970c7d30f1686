import asyncio
import csv
import json
import time
from datetime import UTC, datetime

import psutil
import pytest

from control_plane.errors import BadInput
from control_plane.gateway.telemetry import recorder
from control_plane.gateway.telemetry.recorder import Recorder, Row
from control_plane.spec.workload import load_workload
from tests.support.clients import eventually

SECRET = "the merger is on Friday"


def rows_of(path):
    with path.open(newline="") as file:
        return list(map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file))


def record(path, *models):
    async def run(opened):
        async with opened.writing():
            for number, model in enumerate(models):
                opened.record(Row(time.monotonic() + number, model, "chat", 5, 7, "ok"))

    asyncio.run(run(Recorder(path)))


def test_a_recording_has_all_the_demand_and_no_content_and_survives_a_full_disk(in_front, tmp_path):
    path = tmp_path / "trace.csv"
    config = {
        "record_trace": str(path),
        "tenants": {"acme": {"key": "acme-key"}, "initech": {"key": "poor-key", "tokens_per_minute": 20}},
    }

    def complete(key="acme-key", model="chat", prompt=(5, 6, 7), max_tokens=4, **headers):
        body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        return gateway.request("/v1/completions", body, key=key, **headers).status

    with in_front(config) as gateway:
        began = datetime.now(UTC)
        assert complete(sla="analytics") == complete(prompt=SECRET) == 200
        assert complete("poor-key", max_tokens=30) == 413
        assert (complete(model="absent"), complete("wrong-key")) == (404, 401)
        eventually(lambda: len(rows_of(path)) == 3)

        # Room for a part of the next row.
        process, before = psutil.Process(gateway.process.pid), path.read_bytes()
        limits = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (len(before) + 10, limits[1]))
        assert complete() == 200
        eventually(lambda: "the trace has a gap" in gateway.log)
        assert path.read_bytes() == before
        process.rlimit(psutil.RLIMIT_FSIZE, limits)

        assert complete(max_tokens=2) == 200
        gateway.process.terminate()
        assert gateway.process.wait() == 0

    first, _, refused, last = rows = rows_of(path)
    assert list(first.values())[1:] == ["chat", "analytics", "3", "4", "ok", "1"]
    assert list(refused.values())[1:] == ["chat", "patient", "3", "30", "refused", "1"]
    assert last["output_tokens"] == "2"
    assert all(began < datetime.fromisoformat(row["timestamp"]) < datetime.now(UTC) for row in rows)
    assert not any(word in path.read_text() for word in ("merger", "acme", "initech", "key"))
    assert len(load_workload(path).replay) == 4


def test_the_option_wins_over_the_settings_file(in_front, tmp_path):
    path = tmp_path / "trace.jsonl"
    with in_front({"record_trace": str(tmp_path / "unused.csv")}, "--record-trace", path) as gateway:
        assert gateway.request("/v2/models/sleeper/generate", {"seconds": [0]}).status == 200
        (row,) = eventually(lambda: rows_of(path))
        with pytest.raises(BadInput, match="another gateway"):
            Recorder(path)
    assert list(row.values())[1:] == ["sleeper", "patient", 0, 0, "ok", 1]
    assert not (tmp_path / "unused.csv").exists()


@pytest.mark.parametrize("name", ["trace.csv", "trace.jsonl"])
def test_a_recording_goes_on_after_a_restart_or_a_crash(tmp_path, name):
    record(path := tmp_path / name, "a")
    record(path, "b")
    path.write_bytes(path.read_bytes()[:-1])
    record(path, "c", "torn")
    path.write_bytes(path.read_bytes()[:-9])
    record(path, "d")
    assert [row["model"] for row in rows_of(path)] == ["a", "b", "c", "d"]
    assert len(load_workload(path).replay) == 4


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.csv", b"timestamp,prompt_tokens\n1,2"),
        ("log.jsonl", b'{"timestamp": 1}\n'),
        ("newer.jsonl", b'{"headway_trace": 2}\n'),
        ("weights.onnx", bytes(range(256))),
    ],
)
def test_another_file_is_left_alone(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(BadInput, match="name another file"):
        Recorder(path)
    assert path.read_bytes() == content


def test_a_path_that_cannot_be_written_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "absent/trace.csv"):
        with pytest.raises(BadInput, match="cannot record to"):
            Recorder(path)


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    record(path := tmp_path / "trace.csv", "=1+1", "+a", "-a", "@a", 'a,"b"')
    assert [row["model"] for row in rows_of(path)] == ["'=1+1", "'+a", "'-a", "'@a", 'a,"b"']


def test_recording_stops_at_the_size_limit(tmp_path, monkeypatch, caplog):
    record(path := tmp_path / "trace.csv", "a")
    monkeypatch.setattr(recorder, "MAX_FILE_BYTES", path.stat().st_size + 10)
    record(path, "b")
    assert len(rows_of(path)) == 1 and "recording has stopped" in caplog.text
