"""The choice of the way to a model, from given measurements, and what its overheads come to."""

import pytest

from control_plane.triton.configs import parse_config, set_parameters
from control_plane.tuning.kinds.batcher.routes import best_route
from control_plane.tuning.result import Workers
from control_plane.tuning.route import Route
from control_plane.tuning.simulation.overheads import Overheads, Usage

GRPC, HTTP = Route(), Route("gateway_http")


def chosen(model_rps, *, grpc=2000, http=9000, bare=7000, machine=1e9, processes=1, may_be_bare=True):
    measured = []

    def measure(route):
        measured.append(route)
        own_rps = {"gateway_grpc": grpc, "gateway_http": http * route.processes, "triton": bare}[route.way]
        return min(own_rps, model_rps, machine)

    return best_route(measure, model_rps, processes, may_be_bare=may_be_bare), measured


def test_nothing_more_is_measured_once_the_model_is_the_limit():
    assert chosen(2200) == (GRPC, [GRPC])
    assert chosen(6000, processes=8) == (HTTP, [GRPC, HTTP])


def test_grpc_stays_unless_another_way_clearly_carries_more():
    assert chosen(60_000, http=2200, bare=2400)[0] == GRPC
    assert chosen(60_000, bare=10_000)[0] == HTTP


def test_workers_double_for_as_long_as_that_helps_and_there_are_cores():
    assert chosen(1e6, processes=5)[0] == Route("gateway_http", 5)
    route, measured = chosen(1e6, machine=19_000, processes=16)
    assert route == Route("gateway_http", 2) and Route("gateway_http", 8) not in measured


def test_bare_triton_is_the_last_resort_and_not_for_a_mix():
    assert chosen(60_000, bare=20_000)[0] == Route("triton")
    assert chosen(60_000, bare=20_000, may_be_bare=False)[0] == HTTP


def test_a_calls_cost_is_told_from_a_requests_and_outlasts_the_light_run():
    def usage(rate_rps, calls):
        return Usage(rate_rps, 50e-6 + 300e-6 * calls, 40e-6, calls)

    fitted = Overheads().refitted(usage(5000, 0.1), usage(300, 1))
    assert (fitted.gateway_s, fitted.call_s) == pytest.approx((50e-6, 300e-6))
    assert fitted.refitted(usage(8000, 0.02)).gateway_s == pytest.approx(50e-6)
    assert fitted.refitted(Usage(100, 1, 1)) == fitted


def test_without_merging_the_whole_cost_is_the_requests():
    fitted = Overheads().refitted(Usage(900, 1e-3, 2e-4), Usage(100, 2e-3, 4e-4))
    assert (fitted.request_s, fitted.call_s) == (1e-3, 0)


def test_the_narrowest_place_counts_and_a_trial_can_raise_the_ceiling():
    overheads = Overheads(2e-4, 4e-5, 1, route=Route("gateway_http", 4))
    assert overheads.request_s == pytest.approx(5e-5)
    capped = Overheads(5e-5, 4e-5, 8000, ceiling_rps=8000)
    assert capped.request_s == capped.slowed(2).request_s == 1 / 8000
    assert capped.refitted(Usage(9000, 5e-5, 4e-5)).request_s == 1 / 9000


def test_workers_are_counted_by_all_that_a_request_costs_even_if_its_call_is_blamed_for_it():
    fitted = Overheads().refitted(Usage(550, 1.7e-3, 1e-4, calls=0.4), light=Usage(150, 5e-3, 1e-4))
    assert fitted.gateway_s == pytest.approx(0)
    assert Overheads(route=HTTP, saturated_s={"grpc": fitted.answer_s}).workers_for(1900).grpc == 5


def test_workers_are_those_that_ran_or_else_follow_the_cpu_time():
    costs = {"grpc": 200e-6, "http": 50e-6}
    assert Overheads(route=HTTP, saturated_s=costs).workers_for(16_000) == Workers(grpc=5, http=1)
    assert Overheads(route=Route("triton", 4), saturated_s=costs).workers_for(30_000) == Workers(9, 3)
    assert Overheads(saturated_s=costs).workers_for(4500) == Overheads().workers_for(9) == Workers(1, 1)


@pytest.mark.parametrize(
    ("way", "count", "route"),
    [
        ("gateway_http", 3, Route("gateway_http", 3)),
        ("pigeon", 1, GRPC),
        ("triton", 10**6, GRPC),
        ("", "", GRPC),
    ],
)
def test_a_route_is_read_from_a_tuned_config(way, count, route):
    set_parameters(config := parse_config("", "test"), tuned_route=way, tuned_route_processes=count)
    assert Route.recorded_in(config) == route
