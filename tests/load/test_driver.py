import asyncio
import itertools

import numpy as np
import uvloop

from control_plane.load.calls import Message, call_for
from control_plane.load.driver import Ramp, Server, open_loop, ramped_loop
from control_plane.load.makers import GenerationMaker, encode_request
from control_plane.load.schedule import LengthLimits, draw_schedule
from control_plane.load.texts import TextMaker
from control_plane.spec.mix import Mix
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Workload
from control_plane.tuning.live.trial import run_trial


def test_requests_are_sent_while_none_is_answered_and_never_early(triton):
    sent, all_sent = [], asyncio.Event()

    async def answered_only_at_the_end(channel, outcome):
        sent.append(outcome)
        if len(sent) == 20:
            all_sent.set()
        await all_sent.wait()

    at_s = [index / 200 for index in range(20)]
    run = uvloop.run(
        open_loop(Server(triton.grpc_address), at_s, [answered_only_at_the_end] * 20, limit_s=60)
    )
    assert not run.cut_short and all(outcome.sent_at >= outcome.scheduled_at for outcome in run.outcomes)


def test_a_run_ends_when_the_server_falls_silent(triton):
    run = uvloop.run(
        open_loop(Server(triton.grpc_address, timeout_s=0.1), [0], [never_answered], limit_s=400)
    )
    assert run.went_silent and run.cut_short


def test_streams_are_counted_token_by_token(triton, tiny_repository):
    triton.load("chat")
    random = np.random.default_rng(0)
    schedule = draw_schedule(Workload(), LengthLimits(4096, generates=True), 20, 100, random)
    maker = GenerationMaker("chat", TextMaker(tiny_repository.root / "chat/1/tokenizer.json"), 4096)
    calls, mix = maker.calls(schedule, random), Mix.single(Targets(0.99, ttft_s=600))
    trial, run = run_trial(Server(triton.grpc_address), schedule, calls, mix, 120, streaming=True)
    assert (trial.passed, trial.met) == (True, 20)
    assert [outcome.tokens for outcome in run.outcomes] == schedule.output_tokens.tolist()


def test_refusals_are_misses_and_a_lost_trial_stops_early(triton):
    schedule = draw_schedule(Workload(), LengthLimits(99, generates=False), 300, 5, np.random.default_rng(0))
    calls = [call_for(Message(encode_request("absent", {"text": "hi"}, [1, 1])))] * 300
    mix = Mix.single(Targets(0.99, latency_s=600))
    trial, _ = run_trial(
        Server(triton.grpc_address), schedule, calls, mix, 120, streaming=False, max_misses=[3]
    )
    assert (trial.passed, trial.met) == (False, 0) and 4 <= trial.requests < 300
    assert "absent" in trial.verdict


async def never_answered(channel, outcome):
    await asyncio.Event().wait()


def test_a_trial_that_gets_no_answer_stops_once_too_many_are_late(triton):
    schedule = draw_schedule(
        Workload(), LengthLimits(99, generates=False), 4000, 20, np.random.default_rng(0)
    )
    mix, calls = Mix.single(Targets(0.99, latency_s=0.001)), [never_answered] * 4000
    trial, _ = run_trial(
        Server(triton.grpc_address), schedule, calls, mix, 400, streaming=False, max_misses=[3]
    )
    assert trial.met == 0 and 3 < trial.requests < 4000


def test_a_ramp_does_not_outrun_the_answers(triton):
    calls = itertools.repeat(never_answered)
    _, callers = uvloop.run(
        ramped_loop(Server(triton.grpc_address), calls, Ramp(2, 2048, send_s=0.05, max_wait_s=1), 0.5)
    )
    assert callers <= 6
