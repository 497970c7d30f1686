import json

import numpy as np
import pytest

from benchmarks.tuner import command, ideal, table, truth, tunes
from benchmarks.tuner.fit import Block, blocks_of, crossing_rps, interval_rps
from benchmarks.tuner.models import CASES, Batcher, Case, Config, Cost, lay_out, read_tuned, write_as_tuned
from benchmarks.tuner.running import save
from benchmarks.tuner.traffic import Arrivals, draw

ROWS = CASES["rows"]


def tune_result(seed, goodput_rps, interval_rps=None, **changes):
    return {
        "seed": seed,
        "budget": "4m",
        "exit_status": 0,
        "goodput_rps": goodput_rps,
        "goodput_interval_rps": interval_rps,
        "evidence": "proven",
        "seconds": 240,
    } | changes


def keep(output, result):
    save(tunes.tune_folder(ROWS, output, result["seed"]) / "result.json", result)


def run_stages(output, *arguments):
    return list(command.run(command.read_options(["--models=rows", f"--output={output}", *arguments])))


@pytest.fixture
def tuned_seeds(monkeypatch):
    seeds = []

    def tune(case, output, seed, budget):
        seeds.append(seed)
        keep(output, result := tune_result(seed, 30, budget=budget))
        return result

    monkeypatch.setattr(tunes, "tune", tune)
    monkeypatch.setattr(command, "side_by_side", lambda jobs, *_, **__: (job() for job in jobs))
    return seeds


def test_blocks_keep_every_request_and_miss():
    blocks = blocks_of(10, 601, [0, 1, 300, 600], seconds=10)
    assert len(blocks) == 6
    assert (sum(each.requests for each in blocks), sum(each.misses for each in blocks)) == (601, 4)


def test_the_fit_finds_a_known_crossing():
    blocks = [Block(rate, 10**6, round(10**4 * (rate / 40) ** 12)) for rate in (36, 39, 41)]
    assert crossing_rps(blocks) == pytest.approx(40, rel=1e-3)


def test_misses_in_bursts_widen_the_interval():
    def width(burst):
        random = np.random.default_rng(0)
        rates = [38, 40, 42] * 40
        blocks = [Block(r, 400, burst * random.poisson(4 * (r / 40) ** 12 / burst)) for r in rates]
        low, high = interval_rps(blocks)
        return high - low

    assert width(9) > 2 * width(1)


def test_the_ideal_queue_counts_the_late_and_the_refused():
    case = Case("any", 250, (Cost(100),), Config((Batcher(2),)))
    arrivals = Arrivals(1, np.array([0, 0.01, 0.02, 0.03, 0.04, 1]), np.ones(6, int))
    assert sorted(ideal.misses(case, case.shipped, arrivals)) == [3, 4]


def test_a_second_instance_helps_only_on_a_second_device():
    def missed(devices, instances):
        case = Case("any", 500, (Cost(100, devices=devices),), Config((Batcher(1, instances=instances),)))
        return len(ideal.misses(case, case.shipped, draw(case, 1000, 12, np.random.default_rng(0))))

    assert missed(2, 2) < 20
    assert min(missed(2, 1), missed(1, 2)) > 150


@pytest.mark.parametrize(("name", "variation"), [("rows", 1), ("bursty", 2)])
def test_arrivals_have_their_rate_and_variation(name, variation):
    gaps = np.diff(draw(CASES[name], 50_000, 20, np.random.default_rng(0)).at_s)
    assert (1 / gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((20, variation), rel=0.03)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_config_is_read_as_it_was_written(case, tmp_path):
    lay_out(case, tmp_path)
    assert read_tuned(case, tmp_path) == case.shipped
    config = Config(tuple(Batcher(3, delay_ms=5, instances=2) for _ in case.costs), in_flight=7)
    write_as_tuned(case, config, tmp_path)
    assert read_tuned(case, tmp_path) == config


def test_tunes_are_set_beside_the_better_of_the_two_live_figures():
    results = [tune_result(1, 36, [38, 41]), tune_result(2, 38, [37, 39.5]), tune_result(3, 37, [35, 38])]
    best = {"goodput_rps": 39, "interval_rps": [38, 40]}
    shipped = {"goodput_rps": 40, "interval_rps": [39, 41]}
    found = table.against_truth(results, best, shipped)
    assert (found["truth_rps"], found["lowest_share"]) == (40, 0.9)
    assert (found["intervals_covering"], found["intervals_overlapping"]) == (1, 2)


def test_a_failed_tune_counts_against_the_spread_and_promises_nothing():
    failed = tune_result(3, 0, exit_status=1, evidence=None)
    found = table.among_themselves([tune_result(1, 40), tune_result(2, 40), failed])
    assert (found["spread"], found["evidence"]) == (1, {"proven": 2, "failed": 1})
    assert tunes.boldest([failed]) is None


def test_only_a_resumed_run_keeps_finished_tunes(tmp_path, tuned_seeds):
    run_stages(tmp_path, "--stages=tunes", "--tunes=2")
    run_stages(tmp_path, "--stages=tunes", "--tunes=3", "--resume")
    assert tuned_seeds == [1, 2, 3]
    run_stages(tmp_path, "--stages=tunes", "--tunes=1", "--resume", "--budget=1m")
    run_stages(tmp_path, "--stages=tunes", "--tunes=1")
    assert tuned_seeds == [1, 2, 3, 1, 1]
    assert len(tunes.kept(ROWS, tmp_path, [1, 2, 3])) == 1


def test_a_stored_truth_is_reused_until_its_model_changes(tmp_path, monkeypatch):
    runs = [
        {"rate_rps": rate, "requests": 2000, "missed": missed, "ideally_missed": missed}
        | {"failed": 0, "send_lag_p99_ms": 1, "cores": 0.1}
        for rate, every in ((40, 100), (38, 200), (40 * 40 / 38, 50))
        if (missed := list(range(0, 2000, every)))
    ]
    monkeypatch.setattr(ideal, "best_config", lambda case: case.shipped)
    monkeypatch.setattr(ideal, "figure", lambda *_: (41, 12))
    for kind in truth.KINDS:
        truth.plan(ROWS, tmp_path, kind)
        path = tmp_path / f"truth/rows/{kind}.json"
        save(path, json.loads(path.read_text()) | {"runs": runs})
    keep(tmp_path / "later", tune_result(1, 38, [37, 42]))

    rows = run_stages(tmp_path / "later", "--stages=truth,table", f"--truth={tmp_path}", "--truth-minutes=3")
    assert rows[-1]["lowest_share"] == pytest.approx(0.95, rel=1e-3)
    assert "| 38.0 | 0.950 |" in (tmp_path / "later/table.md").read_text()
    assert truth.stored(Case("rows", 400, ROWS.costs, ROWS.shipped), tmp_path, "best") is None


@pytest.mark.parametrize("argument", ["--models=rows,none", "--stages=", "--parallel=0", "--tunes=two"])
def test_a_bad_option_is_refused(argument):
    with pytest.raises(SystemExit):
        command.read_options([argument])
