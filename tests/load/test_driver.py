import asyncio

import numpy as np
import uvloop

from control_plane.load.calls import encode_request, generation_calls, unary_call
from control_plane.load.driver import open_loop
from control_plane.load.schedule import LengthLimits, draw_schedule
from control_plane.load.texts import TextMaker
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Workload
from control_plane.tuning.trial import run_trial


def test_requests_are_sent_while_none_is_answered_and_never_early(triton):
    sent, all_sent = [], asyncio.Event()

    async def answered_only_at_the_end(channel, outcome):
        sent.append(outcome)
        if len(sent) == 20:
            all_sent.set()
        await all_sent.wait()

    at_s = [index / 200 for index in range(20)]
    run = uvloop.run(open_loop(triton.grpc_address, at_s, [answered_only_at_the_end] * 20, limit_s=60))
    assert not run.cut_short and all(outcome.sent_at >= outcome.scheduled_at for outcome in run.outcomes)


def test_streams_are_counted_token_by_token(triton, tiny_repository):
    triton.load("chat")
    random = np.random.default_rng(0)
    schedule = draw_schedule(Workload(), LengthLimits(4096, generates=True), 20, 100, random)
    calls = generation_calls(
        "chat", schedule, TextMaker(tiny_repository.root / "chat/1/tokenizer.json"), random
    )
    trial, run = run_trial(triton.grpc_address, schedule, calls, Targets(0.99, ttft_s=600), 120)
    assert (trial.passed, trial.met) == (True, 20)
    assert [outcome.tokens for outcome in run.outcomes] == schedule.output_tokens.tolist()


def test_refusals_are_misses_and_a_lost_trial_stops_early(triton):
    schedule = draw_schedule(Workload(), LengthLimits(99, generates=False), 300, 5, np.random.default_rng(0))
    calls = [unary_call(encode_request("absent", {"text": "hi"}, [1, 1]))] * 300
    trial, _ = run_trial(triton.grpc_address, schedule, calls, Targets(0.99, latency_s=600), 120)
    assert (trial.passed, trial.met) == (False, 0) and 4 <= trial.requests < 300
    assert "absent" in trial.verdict
