"""A sample of each stored format, as a release wrote it. Add a sample for a new version; never edit one."""

import csv
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from control_plane.errors import BadInput
from control_plane.gateway.batches.lines import unfinished
from control_plane.gateway.batches.store import File, StorageError, Store
from control_plane.model_contract.manifest import Manifest
from control_plane.report.documents import sweep_csv
from control_plane.report.stored import read_results
from control_plane.spec.gateway import load_gateway
from control_plane.spec.mix import load_sla_mix
from control_plane.spec.workload import Workload, load_workload
from control_plane.triton.configs import read_config
from control_plane.triton.history import History
from control_plane.triton.plans import PlanRecord
from control_plane.triton.provenance import tuned_goodput_rps
from control_plane.tuning.search.simulator import Simulator
from control_plane.tuning.storage.profiles import read_performance
from control_plane.tuning.storage.stored import Profile, Stored
from tests.support import results

SAMPLES = Path(__file__).with_name("samples")


def test_an_export_a_plan_and_a_tuned_config():
    manifest = Manifest.read(SAMPLES)
    assert (manifest.precision, manifest.decoder.layers, manifest.decoder.kv_bytes_per_token) == (
        "fp32",
        30,
        46_080,
    )
    assert PlanRecord.read(SAMPLES).shapes.bounds([-1, -1], 4) == [[1, 1], [4, 20], [64, 512]]
    assert tuned_goodput_rps(read_config(SAMPLES / "tuned.pbtxt")) == 3.982


@pytest.mark.parametrize(
    ("name", "kind"),
    [("batch", "BatcherPerformance"), ("decoder", "LlmPerformance"), ("black-box", "ExternalLlmPerformance")],
)
def test_a_profile_can_still_be_simulated(name, kind):
    performance = read_performance(SAMPLES / f"profile-{name}.json")
    mix = load_sla_mix(["documents"]).mix("m", streaming=performance.streams)
    assert type(performance).__name__ == kind
    assert Simulator(performance, Workload(), mix).forecast(performance.base, 200).goodput_rps > 0


@pytest.mark.parametrize("name", ["batch", "decoder", "black-box"])
def test_a_profile_is_written_with_the_names_that_it_was_read_by(tmp_path, name):
    sample, copy = SAMPLES / f"profile-{name}.json", tmp_path / "profile.json"
    Stored(copy, Profile, "").write(Profile(read_performance(sample), "", []))
    before, after = (json.loads(path.read_text())["content"]["twin"] for path in (sample, copy))
    assert before.keys() <= after.keys()


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999"])
def test_a_profile_with_a_number_that_is_not_finite_is_refused(tmp_path, number):
    text = (SAMPLES / "profile-black-box.json").read_text().replace('"knots": [0.0', f'"knots": [{number}')
    (tmp_path / "profile.json").write_text(text)
    with pytest.raises(BadInput, match="is not a profile"):
        read_performance(tmp_path / "profile.json")


def test_results_can_be_priced_again_and_a_sweeps_columns_stay(tmp_path):
    assert [read_results(SAMPLES / name)[0].model for name in ("tune.json", "sweep.json")] == [
        "embed",
        "costly",
    ]
    then = next(csv.reader((SAMPLES / "sweep.csv").read_text().splitlines()))
    now = next(csv.reader(sweep_csv(results.sweep_result(tmp_path)).splitlines()))
    assert {*then[:3], *then[then.index("rate_rps") : then.index("passed") + 1], *then[-2:]} <= set(now)


def test_a_history(tmp_path):
    shutil.copy(SAMPLES / "history.json", tmp_path)
    history = History(tmp_path)
    assert [each.name for each in history.releases("sleeper")] == ["applied", "applied"]
    assert history.active["sleeper"].parsed()["sleeper"].max_batch_size == 8
    assert history.entries[0].outcome == "kept"


def test_what_users_write():
    config = load_gateway(SAMPLES / "gateway.yaml", [])
    assert config.classes["premium"].targets("embed", streaming=False).latency_s == 0.1
    assert (config.file.limits.probation, config.file.reserved[0].covers("acme", "chat")) == (4, True)
    assert load_workload(SAMPLES / "workload.yaml").prompt_tokens.p95 == 128
    assert load_workload(SAMPLES / "trace.csv").replay.output_tokens.tolist() == [32, 16]


def test_a_batch_that_is_half_done(tmp_path):
    folder, store = shutil.copytree(SAMPLES / "batches", tmp_path / "batches"), Store(tmp_path)
    database = sqlite3.connect(folder / "batches.sqlite")
    database.executescript((folder / "batches.sql").read_text())
    (batch,) = store.open_batches()
    assert (batch.completed, batch.total, batch.metadata) == (1, 2, {"job": "nightly"})
    (line,) = unfinished(folder / batch.id, int(batch.done, 16), with_bodies=True)
    assert (line.custom_id, json.loads(line.body)) == ("1", {"model": "chat", "prompt": "b"})
    assert store.find(File, "us", batch.input_file_id).filename == "nightly.jsonl"
    database.execute("PRAGMA user_version = 2")
    with pytest.raises(StorageError, match="newer Headway"):
        store.open_batches()
