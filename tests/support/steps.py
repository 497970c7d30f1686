"""A step scheduler in simulated time."""

from control_plane.scheduling.steps.policies import POLICIES
from control_plane.scheduling.steps.scheduler import StepScheduler
from control_plane.scheduling.steps.step import StepLimits, Urgency

URGENT = Urgency(1, ttft_s=0.5, tpot_s=0.1)
BULK = Urgency(3, max_step_s=0.15)
CLASSES = [URGENT, Urgency(2, ttft_s=2, tpot_s=0.5), BULK]


def step_s(step):
    decodes, prompt_tokens, _, _ = step.shape
    return 0.02 + 0.002 * decodes + 0.0015 * prompt_tokens


def scheduler_with(*requests, max_running=8, step_tokens=10, kv_tokens=1000, policy="sarathi"):
    scheduler = StepScheduler(StepLimits(max_running, step_tokens, kv_tokens, 2, 200), POLICIES[policy])
    for request in requests:
        scheduler.add(request)
    return scheduler


def advance(scheduler):
    step = scheduler.plan(0)
    for request in scheduler.complete(step, 0, 0):
        if request.generated == request.max_output_tokens:
            scheduler.remove(request)
    return step.decodes, step.chunks


def play(scheduler, arrivals, until_s, on_end=lambda request: None):
    """Returns the steps that it ran."""
    now, steps, unsent = 0.0, [], list(arrivals)
    while now < until_s and (unsent or not scheduler.idle):
        while unsent and unsent[0].arrived_at <= now:
            scheduler.add(unsent.pop(0))
        if not (step := scheduler.plan(now)):
            now = min([step.retry_at, *(each.arrived_at for each in unsent[:1])])
            continue
        steps.append(step)
        scheduler.timer.observe(step.shape, step_s(step))
        now += step_s(step)
        for request in scheduler.complete(step, now, step_s(step)):
            if request.generated == request.max_output_tokens:
                scheduler.remove(request)
                on_end(request)
    return steps


def tokens_in(step):
    return len(step.decodes) + step.prompt_tokens


def met(request):
    tpot_s = (request.last_token_at - request.first_token_at) / max(request.generated - 1, 1)
    finished = request.generated == request.max_output_tokens
    return (
        finished and request.first_token_at <= request.first_token_due_at and tpot_s <= request.urgency.tpot_s
    )
