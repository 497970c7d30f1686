"""The load driver over HTTP, from one process and from several."""

import asyncio
import itertools
import socket

import numpy as np
import pytest
import uvloop

from control_plane.errors import HeadwayError
from control_plane.load.calls import Message, call_for
from control_plane.load.driver import Server, open_loop
from control_plane.load.makers import MAX_DISTINCT_REQUESTS, encode_request
from control_plane.load.schedule import draw_schedule
from control_plane.load.spread import spread_closed_loop, spread_open_loop
from control_plane.load.tensor_maker import TensorMaker
from control_plane.spec.mix import Mix
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Workload
from control_plane.triton.configs import parse_config
from control_plane.triton.metrics import Activity
from control_plane.triton.server.process import TritonServer
from control_plane.tuning.live.trial import run_trial
from tests.support.models import ECHO, ECHO_CONFIG, add_python_model

ABSENT = call_for(Message(encode_request("absent", {"text": "hi"}, [1, 1])))
OK = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    add_python_model(root := tmp_path_factory.mktemp("repository"), "echo", ECHO, config=ECHO_CONFIG)
    with TritonServer(root) as server:
        server.load("echo")
        yield server
        server.stop(at_once=True)


def load(count, rate_rps):
    maker, random = (
        TensorMaker("echo", parse_config(ECHO_CONFIG, "test"), Workload()),
        np.random.default_rng(0),
    )
    schedule = draw_schedule(Workload(), maker.limits, count, rate_rps, random, [0.5, 0.5])
    return schedule, maker.calls(schedule, random, [(), (("x-headway-sla", "other"),)])


@pytest.mark.parametrize("processes", [1, 3])
def test_each_request_is_sent_once_and_timed_from_its_place_in_the_schedule(echo, processes):
    (schedule, calls), before = load(200, 400), Activity.read(echo, "echo")
    server = Server(echo.http_address, speaks_http=True, driver_processes=processes)
    run = uvloop.run(spread_open_loop(server, schedule.at_s.tolist(), calls, limit_s=300))
    assert len(run.finished) == (Activity.read(echo, "echo") - before).requests == 200 and not run.cut_short
    due_at = np.array([outcome.scheduled_at for outcome in run.outcomes])
    assert due_at - due_at[0] == pytest.approx(schedule.at_s - schedule.at_s[0], abs=1e-6)
    assert [outcome.class_index for outcome in run.outcomes] == schedule.classes.tolist()
    assert all(outcome.scheduled_at <= outcome.sent_at < outcome.last_at for outcome in run.outcomes)


def test_callers_are_shared_among_processes(echo):
    server = Server(echo.http_address, speaks_http=True, driver_processes=2)
    assert len(uvloop.run(spread_closed_loop(server, load(9, 1)[1], 5, send_s=0, limit_s=300)).finished) == 5


def test_a_lost_trial_stops_every_process(echo):
    server, mix = (
        Server(echo.http_address, speaks_http=True, driver_processes=2),
        Mix.single(Targets(0.99, latency_s=600)),
    )
    schedule = load(4000, 20)[0]
    trial, _ = run_trial(server, schedule, [ABSENT] * 4000, mix, 400, streaming=False, max_misses=[3])
    assert trial.met == 0 and 4 <= trial.requests < 4000 and "unknown model: 'absent'" in trial.verdict


def against(answer, count, **options):
    """A server of the test's own, which gives each request to `answer`."""

    async def serve(reader, writer):
        request = ABSENT.over_http
        while not (writer.is_closing() or len(await reader.read(len(request))) < len(request)):
            await answer(writer)
        writer.close()

    async def run():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener:
            address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
            server = Server(address, speaks_http=True, **options)
            return await open_loop(server, [0] * count, [ABSENT] * count, limit_s=300)

    return uvloop.run(run())


def test_connections_are_added_so_that_no_request_waits_for_an_answer():
    arrivals, all_came = itertools.count(1), asyncio.Event()

    async def only_once_all_came(writer):
        if next(arrivals) == 100:
            all_came.set()
        await all_came.wait()
        writer.write(OK)

    assert len(against(only_once_all_came, 100).finished) == 100


def test_past_the_limit_on_connections_requests_take_turns():
    writers = set()

    async def answer(writer):
        writers.add(writer)
        writer.write(OK)

    assert (
        len(against(answer, 50, warm_connections=9, max_connections=3).finished) == 50 and len(writers) == 3
    )


@pytest.mark.parametrize(
    ("sent", "error", "is_failure"),
    [
        (
            b'HTTP/1.1 429 No\r\nconnection: close\r\ncontent-length: 16\r\n\r\n{"error":"busy"}',
            "429: busy",
            False,
        ),
        (b"HTTP/1.1 500 No\r\nconnection: close\r\ncontent-length: 4\r\n\r\noops", "500: oops", True),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nhalf", "closed the connection", True),
        (b"hello", "not HTTP", True),
    ],
)
def test_a_refusal_is_a_miss_and_anything_else_a_failure(sent, error, is_failure):
    async def answer(writer):
        writer.write(sent)
        writer.close()

    run = against(answer, 5)
    assert len(run.outcomes) == 5 and not run.finished
    assert all(error in outcome.error and bool(outcome.failure) == is_failure for outcome in run.outcomes)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_server_that_is_not_there_is_named(processes):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        server = Server(f"127.0.0.1:{unused.getsockname()[1]}", speaks_http=True, driver_processes=processes)
        with pytest.raises(HeadwayError, match="no server answers"):
            uvloop.run(spread_open_loop(server, [0, 0], [ABSENT] * 2, limit_s=300))


def test_a_long_run_repeats_its_requests_within_their_classes():
    schedule, calls = load(MAX_DISTINCT_REQUESTS + 500, 1000)
    assert len(set(calls)) == MAX_DISTINCT_REQUESTS
    assert [call.class_index for call in calls] == schedule.classes.tolist()
