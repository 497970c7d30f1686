"""The benchmark's options and stages: `make bench ARGS="tuner --models rows,wide --parallel 2"`."""

import argparse
import shutil
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import psutil

from benchmarks.rig import RESULTS, Row
from benchmarks.tuner import loadgen, table, truth, tunes
from benchmarks.tuner.models import CASES, Case
from benchmarks.tuner.running import side_by_side
from control_plane.spec.units import parse_duration_s

STAGES = ("truth", "tunes", "loadgen", "table")


def read_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "benchmarks tuner", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--models", type=partial(_some_of, CASES), default=",".join(CASES), help="with commas between")
    add("--stages", type=partial(_some_of, STAGES), default=",".join(STAGES), help="with commas between")
    add("--output", type=Path, default=RESULTS / "tuner", help="where every run's files are kept")
    add("--truth", type=Path, help="another run's output, which holds the truth in place of this one's")
    add("--truth-minutes", type=_positive, default=18, help="of each config, with those already stored")
    add("--tunes", type=_positive, default=5, help="for each model, with seeds from 1")
    add("--budget", default="4m", help="of each tune")
    add("--queries", type=_positive, default=5000, help="the fewest that LoadGen sends")
    add("--parallel", type=_positive, default=1, help="how many runs go side by side")
    add("--resume", action="store_true", help="keep the tunes and LoadGen runs that have finished")
    options = parser.parse_args(arguments)
    options.output = options.output.resolve()
    options.truth = (options.truth or options.output).resolve()
    options.seeds = range(1, options.tunes + 1)
    return options


def run(options: argparse.Namespace | None = None) -> Iterator[Row]:
    options = options or read_options([])
    cases = [CASES[name] for name in options.models]
    for name, stage in zip(STAGES, (_measure_truth, _tune, _check_promises, _tabulate), strict=True):
        if name in options.stages:
            yield from stage(cases, options)


def _measure_truth(cases: list[Case], options: argparse.Namespace) -> Iterator[Row]:
    wanted = [
        (case, options.truth, kind) for kind in truth.KINDS for case in cases if not case.outruns_machine
    ]
    # All the computing is done first, so that it cannot disturb a live run.
    plans = [partial(truth.plan, *case) for case in wanted if not truth.stored(*case)]
    list(side_by_side(plans, min(options.parallel, psutil.cpu_count() or 1), stagger_s=0))
    minutes = options.truth_minutes
    unfinished = [case for case in wanted if not truth.is_complete(truth.stored(*case), minutes)]
    list(side_by_side([partial(truth.measure, *case, minutes) for case in unfinished], options.parallel))
    yield from (truth.figures(*case) for case in wanted)


def _tune(cases: list[Case], options: argparse.Namespace) -> Iterator[Row]:
    output = options.output
    if not options.resume:
        for case in cases:
            shutil.rmtree(tunes.case_folder(case, output), ignore_errors=True)
    # A model's tunes are apart in time, so that one slow spell of the machine does not meet them all.
    jobs = [
        partial(tunes.tune, case, output, seed, options.budget)
        for seed in options.seeds
        for case in cases
        if not tunes.has_finished(case, output, seed, options.budget)
    ]
    # A tune computes most in its first minute, so their starts are spread over a whole budget.
    yield from side_by_side(jobs, options.parallel, parse_duration_s(options.budget) / options.parallel)


def _check_promises(cases: list[Case], options: argparse.Namespace) -> Iterator[Row]:
    jobs = []
    for case in cases:
        if not (boldest := tunes.boldest(tunes.kept(case, options.output, options.seeds))):
            yield {"model": case.name, "within_target": False, "note": "no kept tune has made a promise"}
            continue
        folder = tunes.tune_folder(case, options.output, boldest["seed"])
        if not (options.resume and loadgen.kept(folder)):
            jobs.append(partial(loadgen.check, case, folder, boldest, options.queries))
    yield from side_by_side(jobs, options.parallel)


def _tabulate(cases: list[Case], options: argparse.Namespace) -> Iterator[Row]:
    rows = [table.row(case, options.truth, options.output, options.seeds) for case in cases]
    yield from rows
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "table.md").write_text(text := table.markdown(rows))
    print(f"\n{text}", flush=True)


def _some_of(known: Collection[str], written: str) -> list[str]:
    names = list(dict.fromkeys(written.split(",")))
    if unknown := set(names) - set(known):
        raise argparse.ArgumentTypeError(f"'{min(unknown)}' is not one of {', '.join(known)}")
    return names


def _positive(written: str) -> int:
    if not written.isdecimal() or int(written) < 1:
        raise argparse.ArgumentTypeError(f"'{written}' is not a whole number above 0")
    return int(written)
