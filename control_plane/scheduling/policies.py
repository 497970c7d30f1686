"""Step policies. Each orders the candidates and sets the budget; the scheduler fills the step."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from control_plane.scheduling.steps import Request, StepLimits

Policy = Callable[[list[Request], Iterator[Request], StepLimits], tuple[Iterable[Request], int]]


def sarathi(
    running: list[Request], waiting: Iterator[Request], limits: StepLimits
) -> tuple[Iterable[Request], int]:
    """A fixed token budget: all decodes, then begun prompts, then new ones in order of arrival."""
    decoding: list[Request] = []
    begun: list[Request] = []
    for request in running:
        (decoding if request.decoding else begun).append(request)
    return chain(decoding, begun, waiting), limits.step_tokens


POLICIES: dict[str, Policy] = {"sarathi": sarathi}
