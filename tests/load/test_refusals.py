"""A refusal for load is a miss. Any other error is a failure, whatever its words."""

import json

import numpy as np
import pytest
import uvloop
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from control_plane.gateway.errors import Failed, OverQuota, QueueFull, Shed
from control_plane.gateway.frontends.openai.bodies import error_body
from control_plane.load.calls import Outcome
from control_plane.load.driver import Server, closed_loop
from control_plane.load.openai_calls import CompletionMaker
from control_plane.load.texts import TextMaker


@pytest.mark.parametrize(
    ("error", "is_failure"),
    [
        ("RESOURCE_EXHAUSTED: reworded [would_miss]", False),
        ("RESOURCE_EXHAUSTED: reworded (retry after 1 s) [queue_full]", False),
        ("INTERNAL: my database is overloaded", True),
        ("INVALID_ARGUMENT: too long [context_length_exceeded]", True),
    ],
)
def test_over_grpc_the_tag_tells(error, is_failure):
    assert bool(Outcome(0.0, error=error).failure) == is_failure


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize(
    ("error", "is_failure"),
    [
        (Shed("reworded " * 100), False),
        (QueueFull("reworded"), False),
        (OverQuota("at its limit"), True),
        (Failed("my database is overloaded"), True),
    ],
)
def test_at_a_url_the_code_tells(error, is_failure, in_stream):
    async def refuse(_):
        if in_stream:
            return web.Response(text=f"data: {json.dumps(error_body(error))}\n\n")
        return web.json_response(error_body(error), status=error.http_status)

    async def send():
        app, maker = web.Application(), CompletionMaker("m", TextMaker(None), 64)
        app.router.add_post("/completions", refuse)
        call = maker.call(maker.message(4, 1, np.random.default_rng(0)), (), 0)
        async with LocalServer(app) as server:
            return await closed_loop(Server(str(server.make_url(""))), [call], 1, send_s=0, limit_s=60)

    (outcome,) = uvloop.run(send()).outcomes
    assert str(error)[:8] in outcome.error and bool(outcome.failure) == is_failure
