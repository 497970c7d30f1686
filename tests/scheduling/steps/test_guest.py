"""The scheduler inside an engine that does not always do as it is told."""

import random
import subprocess
import sys
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from control_plane.scheduling.steps.guest import GuestScheduler, Progress
from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.step import Request
from tests.support.steps import BULK, CLASSES, URGENT, step_s

SLOTS, STEP_TOKENS = 4, 32


@given(st.integers(0, 10**6))
def test_plans_fit_the_engine_and_every_request_ends_whatever_it_refuses(seed):
    draw, now = random.Random(seed), 0.0
    guest = GuestScheduler(SLOTS, STEP_TOKENS, POLICIES["headway"], lambda _: 0)
    unsent = [
        Request(draw.randint(1, 80), draw.randint(1, 9), draw.choice(CLASSES), n / 9) for n in range(15)
    ]
    # The engine's own account.
    computed, generated = {}, dict.fromkeys(unsent, 0)
    for _ in range(5000):
        while unsent and unsent[0].arrived_at <= now:
            guest.add(unsent.pop(0))
        guest.follow([Progress(one, done, generated[one]) for one, done in computed.items()], 10**6, now)
        step = guest.plan(now)
        assert step.tokens <= STEP_TOKENS and (step or guest.idle) and not {*step.evicted} & {*step.requests}
        assert all(computed[one] == one.prompt_tokens + generated[one] - 1 for one in step.decodes)
        for request in step.evicted:
            del computed[request]
        for request, tokens in [*((one, 1) for one in step.decodes), *step.chunks]:
            if request not in computed and draw.random() < 0.2:
                continue
            # It may also run more of a prompt than it was asked to.
            whole = request.prompt_tokens + generated[request]
            computed[request] = whole if draw.random() < 0.1 else computed.get(request, 0) + tokens
            assert computed[request] <= whole
            generated[request] += computed[request] == whole
            if generated[request] == request.max_output_tokens:
                guest.remove(request)
                del computed[request]
        assert len(computed) <= SLOTS
        if computed and draw.random() < 0.05:
            computed.popitem()
        guest.timer.observe(step.shape, step_s(step))
        now += step_s(step)
        if guest.idle and not unsent:
            break
    assert all(tokens == request.max_output_tokens for request, tokens in generated.items())


def test_a_flood_leaves_the_slots_that_urgent_requests_have_lately_needed():
    guest, now = GuestScheduler(8, 256, POLICIES["headway"], lambda _: 0), 0.0
    flood = [Request(20, 30 + n % 9, BULK) for n in range(900)]
    chats, running, evictions = [Request(10, 6, URGENT, n) for n in range(1, 60)], {}, 0
    for request in flood:
        guest.add(request)
    while chats:
        if chats[0].arrived_at <= now:
            guest.add(chats.pop(0))
        guest.follow(running.values(), 10**6, now)
        step = guest.plan(now)
        evictions += len([running.pop(request) for request in step.evicted])
        for request, tokens in [*((one, 1) for one in step.decodes), *step.chunks]:
            generated = request.generated + (tokens == request.uncomputed)
            running[request] = Progress(request, request.computed + tokens, generated)
            if generated == request.max_output_tokens:
                guest.remove(running.pop(request).request)
        guest.timer.observe(step.shape, step_s(step))
        now += step_s(step)
    assert evictions == 1 and len(running) >= 6


def test_an_unknown_vllm_gets_a_warning_and_its_own_scheduler_with_no_package_installed(tmp_path):
    modules = {
        "__init__": "__version__ = '9.1.0'",
        "logger": "from logging import getLogger as init_logger",
        "v1/core/sched/scheduler": "class Scheduler: pass",
        "v1/core/sched/async_scheduler": "class AsyncScheduler:\n def __init__(s, *_, **k): print(k)",
    }
    for name, source in modules.items():
        (path := tmp_path / f"vllm/{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    (tmp_path / "control_plane").symlink_to(Path(__file__).resolve().parents[3] / "control_plane")
    script = (
        "from types import SimpleNamespace as Of; from control_plane.vllm import Scheduler;"
        "config = Of(scheduler_config=Of(async_scheduling=True));"
        "print(type(Scheduler(vllm_config=config, block_size=16)).__name__)"
    )
    done = subprocess.run(
        [sys.executable, "-S", "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.split("\n")[:2] == ["{'block_size': 16}", "AsyncScheduler"]
    assert "schedules as usual" in done.stderr and "9.1.0" in done.stderr
