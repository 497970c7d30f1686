"""Results with invented numbers, for whatever shows or sends one."""

from dataclasses import replace

from control_plane.spec.mix import Mix, load_sla_mix
from control_plane.tuning.result import (
    Candidate,
    ClassResult,
    Comparison,
    LiveTrial,
    Setup,
    SimulatedPoint,
    SweepPoint,
    SweepResult,
    TrafficFacts,
    Trial,
    TuneResult,
    VerifyResult,
)

BEFORE = 'name: "m"\nmax_batch_size: 64\ndynamic_batching {\n  max_queue_delay_microseconds: 0\n}\n'
AFTER = BEFORE.replace("0\n}", "2000\n  preferred_batch_size: 16\n}")


def setup(folder, *, streaming=False, slas=("chat",), tokens=True):
    sla_mix, model = load_sla_mix(slas), "chat" if streaming else "embed"
    lengths = (40.0, 10.0 if streaming else None) if tokens else (None, None)
    traffic = TrafficFacts("Poisson arrivals", streaming, *lengths, None, None)
    mix = sla_mix.mix(model, streaming=streaming)
    return Setup(model, sla_mix.name, mix, traffic, "Some CPU, 2 cores", 2, "2.51.0", folder / "chat.v2")


def settings(size, delay_us=2000):
    return {"max_batch_size": 64, "preferred_batch_size": [size], "max_queue_delay_microseconds": delay_us}


def capacity_rps(size):
    return size / (0.012 + 0.003 * size)


def latencies_ms(where, size, rate_rps, scale=1.0):
    """A queue's, which grow without bound near its capacity."""
    median_ms = scale * (14 + size) / max(1 - rate_rps / capacity_rps(size), 0.02) ** 0.9
    medians = (
        {"ttft": median_ms, "tpot": median_ms**0.7} if where.traffic.generates else {"latency": median_ms}
    )
    spread = {50: 1, 95: 1.9, 99: 2.6}
    return {f"{name}_p{p}": round(ms * k, 2) for name, ms in medians.items() for p, k in spread.items()}


def trial(where, size, rate_rps):
    passed = rate_rps <= 0.85 * capacity_rps(size)
    times = latencies_ms(where, size, rate_rps, 1.06)
    classes = [
        ClassResult(each.name, count, count - 1 if passed else count // 2, times)
        for each in where.mix.classes
        for count in [round(2000 * each.share)]
    ]
    return Trial(
        rate_rps,
        2000,
        sum(each.met for each in classes),
        passed,
        "passed" if passed else "too many misses",
        times,
        None,
        min(rate_rps, capacity_rps(size)),
        classes,
        {each: 5 + each * (size + 3 - each) for each in range(1, size + 1)},
        {"gateway": 3.0, "queue": 61.0, "compute": 48.0, "network": 1.5},
    )


def pooled(one, times):
    classes = [replace(each, requests=times * each.requests, met=times * each.met) for each in one.classes]
    return replace(one, requests=times * one.requests, met=times * one.met, classes=classes)


def comparison(where, size):
    curve = []
    for step in range(1, 21):
        rate_rps = capacity_rps(size) * step / 20
        times = latencies_ms(where, size, rate_rps)
        classes = [ClassResult(each.name, 100, 100, times) for each in where.mix.classes]
        curve.append(SimulatedPoint(rate_rps, step <= 17, classes, times))
    return Comparison(settings(size), 0.8 * capacity_rps(size), curve)


def tune_result(folder, **kind):
    """200 requests/s, against 53.3 without batching."""
    where = setup(folder, **kind)
    trials = [
        LiveTrial(settings(size), trial(where, size, rate_rps), latencies_ms(where, size, rate_rps))
        for size, rate_rps in ((4, 150.0), (32, 270.0), (16, 200.0), (16, 200.0))
    ]
    sizes = {"chosen": 16, "previous": 4, "no batching": 1, "rule of thumb": 8}
    return TuneResult(
        where,
        seconds=94.0,
        simulations=1200,
        trials=trials,
        notes=["the profile was reused"],
        candidates=[
            Candidate(settings(size), comparison(where, size).goodput_rps, 14.0 + size)
            for size in (4, 8, 12, 16)
        ],
        common_rate_rps=40.0,
        proof=pooled(trials[-1].trial, 2),
        settings=settings(16),
        config=folder / where.model / "configs/chat.pbtxt",
        predicted_rps=237.0,
        evidence="proven",
        goodput_interval_rps=(200.0, 214.0),
        previous_rps=comparison(where, 4).goodput_rps,
        previous_is_live=True,
        comparisons={name: comparison(where, size) for name, size in sizes.items()},
        config_texts={where.model: (BEFORE, AFTER)},
    )


def verify_result(folder, rate_rps=200.0):
    """It holds up to 226 requests/s."""
    where = setup(folder)
    sample = trial(where, 16, rate_rps)
    return VerifyResult(
        where,
        seconds=31.0,
        rate_rps=rate_rps,
        holds=sample.passed,
        evidence="proven",
        goodput_interval_rps=(210.0, 230.0),
        sample=sample,
        trials=[LiveTrial(settings(16), sample, {})],
        settings=settings(16),
        config=folder / where.model / "configs/chat.pbtxt",
    )


def infeasible_result(folder):
    where = setup(folder)
    where = replace(where, mix=Mix.single(replace(where.mix.classes[0].targets, latency_s=0.005)))
    failed = replace(trial(where, 1, 5.0), met=0, passed=False, verdict="too many misses")
    trials = [LiveTrial(settings(1), failed, latencies_ms(where, 1, 5.0))]
    return TuneResult(where, 20.0, 1000, trials, nearest_targets_s={"latency": 0.058}, nearest_is_live=True)


def sweep_result(folder, **kind):
    """The best is 200 requests/s, and the existing config's is 100."""
    where = setup(folder, **kind)
    points = []
    for size in (1, 4, 16):
        points += [
            SweepPoint(settings(size), r, None, trial(where, size, r)) for r in (50.0, 100.0, 200.0, 250.0)
        ]
    points += [SweepPoint(settings(16), None, n, trial(where, 16, r)) for n, r in ((1, 30.0), (8, 170.0))]
    return SweepResult(where, 61.0, points, settings(4), config_texts={where.model: (BEFORE, AFTER)})
