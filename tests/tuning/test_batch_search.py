"""The search for batch settings and the configs that it writes, on cost models whose best answer is known."""

import math
from unittest import mock

import pytest

from control_plane.errors import BadInput
from control_plane.load.schedule import LengthLimits
from control_plane.spec.mix import Mix, load_agreements
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Workload
from control_plane.triton.configs import parameter, parse_config
from control_plane.triton.queue_policy import follows_classes, may_stall
from control_plane.tuning.budget import Budget
from control_plane.tuning.kinds.batcher.configs import Parts
from control_plane.tuning.kinds.batcher.performance import BatcherPerformance, Measured
from control_plane.tuning.search.candidates import Search
from control_plane.tuning.simulation.costs import BatchCost, Curve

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


def twin_of(fixed_s, row_s, most_rows=256):
    base = parts_of().read()
    cost = BatchCost(Curve((0, 256), (fixed_s, fixed_s + 256 * row_s)), 1)
    limits = LengthLimits(9, generates=False, sizes=(1,))
    return BatcherPerformance(
        limits, base, False, True, (most_rows,), measured=[Measured(base.layouts, [cost], 0)]
    )


def best(twin, mix=ONE_SECOND, previous=None, **options):
    # The search sizes its runs by how long a first one takes, which must not depend on this machine.
    with mock.patch("control_plane.tuning.search.candidates.time") as clock:
        clock.perf_counter.side_effect = [0, 2e-4]
        search = Search(twin, Workload(), mix, 0, 0.3)
    candidates = twin.candidates(previous or twin.base, mix, **options)
    return search.finalists(candidates, Budget("m", math.inf))[0]


def test_a_large_fixed_cost_calls_for_large_batches_within_what_was_proven():
    assert best(twin_of(0.1, 0.002)).settings.stages[0].max_rows >= 96
    found = best(twin_of(0.1, 0.002, most_rows=20))
    assert found.settings.stages[0].max_rows == 20
    assert found.goodput_rps == pytest.approx(0.97 * 2 * 20 / 0.14, rel=0.06)


def test_the_promised_batch_size_is_lowered_only_on_request():
    twin = twin_of(0.1, 0.002)
    assert min(each.stages[0].max_rows for each in twin.candidates(twin.base, ONE_SECOND)) == 8
    earlier = twin.base.changed({"max_batch_size": "64"})
    assert min(each.stages[0].max_rows for each in twin.candidates(earlier, ONE_SECOND)) == 64
    assert min(each.stages[0].max_rows for each in twin.candidates(earlier, ONE_SECOND, may_lower=True)) == 1


def test_a_mix_is_held_to_its_strictest_class_and_gains_from_its_patient_one():
    twin, goodputs_rps = twin_of(0.02, 0.05, most_rows=8), []
    for slas in (["chat"], ["chat:20", "documents:80"], ["documents"]):
        mix = load_agreements(slas).mix("m", streaming=False)
        goodputs_rps.append(best(twin, mix).goodput_rps)
    assert goodputs_rps[0] < goodputs_rps[1] < 1.03 * goodputs_rps[2]


def test_only_tuned_fields_change():
    parts = parts_of()
    values = {"instance_count": "5", "preferred_batch_size": "4+2", "intra_op_thread_count": "3"}
    config = parts.configs(settings := parts.read().changed(values), ONE_SECOND)["m"]
    assert [(each.name, each.count, each.host_policy) for each in config.instance_group] == [
        ("a", 3, ""),
        ("b", 2, "far"),
    ]
    assert config.dynamic_batching.preserve_ordering and config.dynamic_batching.preferred_batch_size == [
        2,
        4,
    ]
    assert (parameter(config, "intra_op_thread_count"), parameter(config, "max_in_flight")) == ("3", "40")
    assert parts.read({"m": config}) == settings
    assert parts.configs(parts.read(), ONE_SECOND) == parts.written


def test_priority_levels_follow_the_classes():
    twin, parts = twin_of(0.1, 0.002), parts_of()
    mix = load_agreements(["chat:1", "analytics:1"]).mix("m", streaming=False)
    (variant,) = twin.variants(twin.base, mix)
    config = parts.configs(variant, mix)["m"]
    assert (config.dynamic_batching.priority_levels, list(config.dynamic_batching.priority_queue_policy)) == (
        3,
        [1],
    )
    assert follows_classes(config) and not may_stall(config)
    assert twin.variants(twin.base, ONE_SECOND) == []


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
        parts_of(text).read().changed(values)
