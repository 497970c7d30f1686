"""Load on models under Triton's sequence batcher."""

import itertools
import json
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import uvloop
from tritonclient.grpc import service_pb2

from control_plane.load.calls import Message, Outcome, no_request
from control_plane.load.driver import Server, closed_loop, open_loop
from control_plane.load.schedule import draw_schedule
from control_plane.load.sequences import SequenceCall, SequenceRules
from control_plane.load.tensor_maker import TensorMaker
from control_plane.model_contract.error_tags import ErrorTag, tagged
from control_plane.spec.input_data import parse_input_data
from control_plane.spec.workload import Workload
from control_plane.triton.configs import parse_config
from control_plane.triton.server.process import TritonServer
from tests.support.repositories import COUNTDOWN, COUNTER, SEQUENCES, add_chain, add_model

LIMIT_S = 120
IDS = 'control_input { name: "id" control { kind: CONTROL_SEQUENCE_CORRID data_type: %s } }'
ITERATIVE = SEQUENCES % "iterative_sequence: true" + " model_transaction_policy { decoupled: true }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    add_model(root, "counter", COUNTER, SEQUENCES % (IDS % "TYPE_INT32"))
    add_chain(root, "chain", "counter")
    add_model(root, "countdown", COUNTDOWN, ITERATIVE)
    server = TritonServer(root)
    server.start()
    try:
        server.load("chain")
        server.load("countdown")
        yield server
    finally:
        server.stop(at_once=True)


def load(server, model, sequences, count):
    document = {"data": [[{"x": [x]} for x in steps] for steps in sequences]}
    maker = TensorMaker(
        model,
        server.config(model),
        Workload(),
        parse_input_data(json.dumps(document).encode(), "data.json"),
        streams=model == "countdown",
        sequences=True,
        members={"counter": server.config("counter")} if model == "chain" else None,
    )
    random = np.random.default_rng(0)
    schedule = draw_schedule(Workload(), maker.limits, count, 500, random)
    return schedule.at_s.tolist(), maker.calls(schedule, random)


def errors(run):
    return [each.error for each in run.outcomes if not each.finished]


@pytest.mark.parametrize("model", ["counter", "chain"])
def test_steps_go_in_order_and_each_counts_as_a_request(server, model):
    at_s, calls = load(server, model, [[1, 2, 3, 4], [1, 2]], 31)
    run = uvloop.run(open_loop(Server(server.grpc_address), at_s, calls, limit_s=LIMIT_S))
    assert (errors(run), len(run.outcomes), run.cut_short) == ([], 31, False)
    assert 8 <= sum(call is not no_request for call in calls) <= 16


def test_callers_that_share_a_call_have_sequences_of_their_own(server):
    _, calls = load(server, "counter", [[1, 2, 3]], 3)
    repeated = itertools.islice(itertools.cycle(calls), 4 * 3)
    run = uvloop.run(closed_loop(Server(server.grpc_address), repeated, 4, send_s=LIMIT_S, limit_s=LIMIT_S))
    assert (errors(run), len(run.outcomes)) == ([], 12)


def test_a_run_that_stops_within_a_sequence_frees_its_slot(server):
    address = Server(server.grpc_address)
    at_s, calls = load(server, "counter", [[1, 0, 3]], 3)
    assert uvloop.run(open_loop(address, at_s, calls, limit_s=LIMIT_S, should_stop=lambda _: True)).cut_short
    assert not errors(uvloop.run(open_loop(address, *load(server, "counter", [[1, 2]], 2), limit_s=LIMIT_S)))


def test_an_iterative_sequence_runs_for_as_many_steps_as_the_model_likes(server):
    at_s, calls = load(server, "countdown", [[5, 5]], 4)
    run = uvloop.run(open_loop(Server(server.grpc_address), at_s, calls, limit_s=LIMIT_S))
    assert (errors(run), [each.tokens for each in run.outcomes]) == ([], [5] * 4)


def play(rules, refusal=None):
    """Three steps, to no server. Returns the parameters of what was sent, and each step's outcome."""
    sent, outcomes = [], []

    async def infer(encoded, metadata):
        sent.append(service_pb2.ModelInferRequest.FromString(encoded).parameters)
        if refusal:
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, (), (), refusal)

    call = SequenceCall([Message(b"")] * 3, rules)
    while call:
        outcomes.append(Outcome(0.0))
        call = uvloop.run(call(SimpleNamespace(unary_unary=lambda _: infer), outcomes[-1]))
    return sent, outcomes


def test_ids_are_strings_for_a_model_that_asks_for_those():
    """Triton 2.51 cannot hand such an id to a Python model as an input."""
    sent, _ = play(SequenceRules.of([parse_config(SEQUENCES % (IDS % "TYPE_STRING"), "test")]))
    (sequence_id,) = {each["sequence_id"].string_param for each in sent}
    assert sequence_id and [each["sequence_end"].bool_param for each in sent] == [False, False, True]


def test_when_its_start_is_shed_every_step_misses_and_no_more_are_sent():
    sent, outcomes = play(SequenceRules(), tagged("no room", ErrorTag.QUEUE_FULL))
    assert len(sent) == 1 and [(each.finished, each.failure) for each in outcomes] == [(False, None)] * 3
