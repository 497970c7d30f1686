"""The search for batch settings and the configs that it writes, on cost models whose best answer is known."""

import pytest

from control_plane.errors import BadInput
from control_plane.load.schedule import LengthLimits
from control_plane.spec.mix import Mix, load_sla_mix
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Workload, parse_workload
from control_plane.triton.configs import follows_classes, may_stall, parameter, parse_config
from control_plane.tuning.kinds.batcher.costing import comparable_capacity_rps, samples_with_all_busy
from control_plane.tuning.kinds.batcher.performance import BatcherPerformance, Measured
from control_plane.tuning.kinds.batcher.settings import Layout, configs_with, read_settings
from control_plane.tuning.parts import Parts
from control_plane.tuning.search.alternatives import Alternatives
from control_plane.tuning.search.candidates import finalists
from control_plane.tuning.search.simulator import Simulator
from control_plane.tuning.simulation.costs import BatchCost, Curve, fit_batches
from control_plane.tuning.simulation.overheads import Overheads

CONFIG = """
backend: "onnxruntime"
max_batch_size: 8
dynamic_batching { preserve_ordering: true }
instance_group [{ name: "a" count: 1 kind: KIND_CPU }]
instance_group [{ name: "b" count: 1 kind: KIND_CPU host_policy: "far" }]
"""
ONE_SECOND = Mix.single(Targets(0.99, latency_s=1))


def parts_of(text=CONFIG):
    configs = {"m": parse_config(text, "test")}
    return Parts(configs, configs)


def performance_of(fixed_s, row_s, max_rows=256):
    base = read_settings(parts_of())
    cost = BatchCost(Curve((0, 256), (fixed_s, fixed_s + 256 * row_s)), 1)
    limits = LengthLimits(9, generates=False, sizes=(1,))
    return BatcherPerformance(
        limits, base, False, True, (max_rows,), measured=[Measured(base.layouts, [cost], 0)]
    )


def best(performance, mix=ONE_SECOND):
    simulator = Simulator(performance, Workload(), mix, effort=0.15)
    settings = finalists(simulator, performance.candidates(performance.base, mix))[0]
    return settings, simulator.forecast(settings, simulator.long_run_requests).goodput_rps


def test_a_large_fixed_cost_calls_for_large_batches_within_what_was_proven():
    assert best(performance_of(0.1, 0.002))[0].stages[0].max_rows >= 96
    settings, goodput_rps = best(performance_of(0.1, 0.002, max_rows=20))
    assert settings.stages[0].max_rows == 20
    assert goodput_rps == pytest.approx(0.97 * 2 * 20 / 0.14, rel=0.04)


def test_a_slow_gateway_lowers_the_goodput_and_not_the_batch_size():
    performance = performance_of(0.1, 0.002)
    unhindered, _ = best(performance)
    performance.overheads = Overheads(gateway_s=0.01)
    settings, goodput_rps = best(performance)
    assert settings == unhindered and 85 < goodput_rps <= 100
    simulator = Simulator(performance, Workload(), ONE_SECOND, effort=0.15)
    assert Alternatives(simulator, settings, goodput_rps).limited_by() == "gateway"
    performance.overheads = Overheads(gateway_s=0.0001)
    assert Alternatives(simulator, settings, goodput_rps).limited_by() == "model"


@pytest.mark.parametrize(("gateway_s", "limit"), [(0.002, "model"), (0.025, "gateway")])
def test_the_luck_of_bursty_arrivals_is_not_blamed_on_the_gateway(gateway_s, limit):
    performance, mix = performance_of(0.04, 0.01), Mix.single(Targets(0.99, latency_s=0.4))
    performance.overheads = Overheads(gateway_s=gateway_s)
    settings = performance.base.changed({"max_batch_size": "16"})
    workload = parse_workload(b"arrivals: bursty", "workload.yaml")
    for seed in range(50, 60):
        simulator = Simulator(performance, workload, mix, effort=0.25, seed=seed)
        assert Alternatives(simulator, settings, 35).limited_by() == limit


@pytest.mark.parametrize(("devices", "gain"), [(1, 1.0), (2, 2.0)])
def test_a_second_instance_gains_only_if_it_has_a_device(devices, gain):
    def measured(instances, samples):
        return Measured(
            (Layout(instances, 0),), [BatchCost(fit_batches(samples, 64), 1)], 0, samples=[samples]
        )

    alone = [(rows, 0.04 + 0.01 * rows, 10) for rows in (1, 4, 16)]
    # The last and largest batch ran when the other instance had finished.
    shared = [*((rows, seconds * 2 / devices, count) for rows, seconds, count in alone), (24, 0.28, 1)]
    one, two = (
        comparable_capacity_rps(measured(*each), measured(1, alone)) for each in ((1, alone), (2, shared))
    )
    assert two / one == pytest.approx(gain, abs=0.07)


@pytest.mark.parametrize(("instances", "devices"), [(2, 1), (2, 2), (4, 1), (4, 2), (4, 4)])
def test_batches_beside_idle_instances_do_not_make_a_shared_device_look_larger(instances, devices):
    def alone_s(rows):
        return 0.04 + 0.035 * rows

    one = Measured((Layout(1, 0),), [BatchCost(Curve((0, 32), (alone_s(0), alone_s(32))), 1)], 0)
    # The small batches ran by themselves, and the large ones with every instance busy.
    crowded_s = alone_s(32) * instances / devices
    samples = [(1, alone_s(1), 10), (5, alone_s(5), 4), (32, crowded_s, 3 * instances)]
    loaded_s = 10 * alone_s(1) + 4 * alone_s(5) + 3 * crowded_s
    many = Measured((Layout(instances, 0),), [], 0, samples=[samples])
    (found,) = samples_with_all_busy(many, [one], loaded_s)
    for rows, seconds, _ in found:
        assert seconds == pytest.approx(alone_s(rows) * instances / devices, rel=0.1)
    other_threads = Measured((Layout(1, 2),), one.stages, 0)
    assert samples_with_all_busy(many, [other_threads], loaded_s) == [samples]


def test_a_batch_stops_at_a_cliff():
    performance = performance_of(0.06, 0.012, max_rows=32)
    samples = [(rows, 0.06 + 0.012 * rows + 0.2 * (rows > 7), 3) for rows in range(1, 20)]
    performance.measured[0].stages = [BatchCost(fit_batches(samples, 32), 1)]
    assert best(performance, Mix.single(Targets(0.99, latency_s=0.6)))[0].stages[0].rows == 7


def test_settings_that_miss_unless_idle_have_no_goodput_to_compare_with():
    performance, mix = performance_of(0.1, 0.002), Mix.single(Targets(0.99, latency_s=0.22))
    simulator, unbatched = (
        Simulator(performance, Workload(), mix, 0.15),
        performance.unbatched(performance.base),
    )
    assert Alternatives(simulator, performance.base, 20, [(unbatched, 0.2)]).goodput_rps(unbatched) == 4
    shares = [(unbatched, 0.01)]
    assert Alternatives(simulator, performance.base, 20, shares).goodput_rps(unbatched) == 0


def test_the_promised_batch_size_is_lowered_only_on_request():
    performance = performance_of(0.1, 0.002)
    assert min(each.stages[0].max_rows for each in performance.candidates(performance.base, ONE_SECOND)) == 8
    earlier = performance.base.changed({"max_batch_size": "64"})
    assert min(each.stages[0].max_rows for each in performance.candidates(earlier, ONE_SECOND)) == 64
    assert (
        min(each.stages[0].max_rows for each in performance.candidates(earlier, ONE_SECOND, may_lower=True))
        == 1
    )


def test_a_mix_is_held_to_its_strictest_class_and_gains_from_its_patient_one():
    performance, goodputs_rps = performance_of(0.02, 0.05, max_rows=8), []
    for slas in (["chat"], ["chat:20", "documents:80"], ["documents"]):
        mix = load_sla_mix(slas).mix("m", streaming=False)
        goodputs_rps.append(best(performance, mix)[1])
    assert goodputs_rps[0] < goodputs_rps[1] < 1.03 * goodputs_rps[2]


def test_only_tuned_fields_change():
    parts = parts_of()
    values = {"instance_count": "5", "preferred_batch_size": "4+2", "intra_op_thread_count": "3"}
    config = configs_with(parts, settings := read_settings(parts).changed(values), ONE_SECOND)["m"]
    assert [(each.name, each.count, each.host_policy) for each in config.instance_group] == [
        ("a", 3, ""),
        ("b", 2, "far"),
    ]
    assert config.dynamic_batching.preserve_ordering and config.dynamic_batching.preferred_batch_size == [
        2,
        4,
    ]
    assert (parameter(config, "intra_op_thread_count"), parameter(config, "max_in_flight")) == ("3", "40")
    assert read_settings(parts, {"m": config}) == settings
    assert configs_with(parts, read_settings(parts), ONE_SECOND) == parts.written


def test_priority_levels_follow_the_classes():
    performance, parts = performance_of(0.1, 0.002), parts_of()
    mix = load_sla_mix(["chat:1", "analytics:1"]).mix("m", streaming=False)
    (variant,) = performance.variants(performance.base, mix)
    config = configs_with(parts, variant, mix)["m"]
    assert (config.dynamic_batching.priority_levels, list(config.dynamic_batching.priority_queue_policy)) == (
        3,
        [1],
    )
    assert follows_classes(config) and not may_stall(config)
    assert performance.variants(performance.base, ONE_SECOND) == []


@pytest.mark.parametrize(
    ("text", "values", "words"),
    [
        (CONFIG, {"instances": "2"}, "did you mean 'instance_count'"),
        (CONFIG, {"preferred_batch_size": "9"}, "from 1 to 8"),
        (CONFIG, {"instance_count": "two"}, "whole number"),
        ('backend: "python"', {"max_batch_size": "4"}, "max_batch_size 0"),
    ],
)
def test_settings_that_make_no_sense_are_refused(text, values, words):
    with pytest.raises(BadInput, match=words):
        read_settings(parts_of(text)).changed(values)
