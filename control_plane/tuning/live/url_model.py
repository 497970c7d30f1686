"""An LLM at an OpenAI-compatible URL, which takes load but has no settings."""

from collections.abc import Callable, Sequence

import numpy as np

from control_plane.errors import BadInput, HeadwayError
from control_plane.load.calls import Call
from control_plane.load.driver import Run, Server
from control_plane.load.openai_calls import CompletionMaker
from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.load.texts import NO_TOKENIZER, TextMaker
from control_plane.model_contract.manifest import TOKENIZER_FILE
from control_plane.tuning.job import Job
from control_plane.tuning.live.trial import run_trial
from control_plane.tuning.request import TuneRequest
from control_plane.tuning.result import Setup, TrafficFacts, Trial

PATIENCE_S = 60.0
# The server's own limit is unknown, and it refuses what is too long.
_CONTEXT_TOKENS = 1 << 20
_SAMPLE = 20_000


class UrlModel:
    def __init__(self, request: TuneRequest, url: str, key: str | None) -> None:
        if len(request.models) != 1:
            raise BadInput("--url needs one --model")
        if request.triton or request.input_data:
            raise BadInput("--url takes no --triton or --input-data")
        (self.name,) = request.models
        job = self.job = Job(request, self.name.replace("/", "--"))
        self.mix, self.server, exported = job.mix(streaming=True), Server(url, PATIENCE_S), job.exported
        texts = TextMaker(exported.weights_folder(job.model) / TOKENIZER_FILE if exported else None)
        headers = (("authorization", f"Bearer {key}"),) if key else ()
        self.maker = CompletionMaker(self.name, texts, _CONTEXT_TOKENS, headers)
        trace = job.workload.replay
        self.notes = [*(trace.notes if trace else ()), *([] if exported else [NO_TOKENIZER])]
        self._random = np.random.default_rng(request.seed)

    def setup(self, report_name: str) -> Setup:
        job, trace = self.job, self.job.workload.replay
        sample = self.draw(len(trace) if trace else _SAMPLE, 1.0)
        traffic = TrafficFacts(
            job.workload.description,
            True,
            float(sample.prompt_tokens.mean()),
            float(sample.output_tokens.mean()),
            trace.rate_rps if trace else None,
            trace.peak_factor if trace and trace.rate_rps else None,
        )
        hardware, stem = (
            f"the server at {self.server.address}",
            job.folder(job.model) / "reports" / report_name,
        )
        return Setup(job.model, job.request.sla_mix.name, self.mix, traffic, hardware, None, "", stem)

    def draw(self, count: int, rate_rps: float) -> Schedule:
        shares = [own.share for own in self.mix.classes]
        return draw_schedule(self.job.workload, self.maker.limits, count, rate_rps, self._random, shares)

    def calls(self, schedule: Schedule) -> list[Call]:
        """Each run has texts of its own, so that the server's prefix cache cannot help."""
        return self.maker.calls(schedule, self._random, [()] * len(self.mix.classes))

    def try_rate(
        self, schedule: Schedule, limit_s: Callable[[], float], max_misses: Sequence[float] = ()
    ) -> tuple[Trial, Run]:
        calls = self.calls(schedule)
        return run_trial(
            self.server, schedule, calls, self.mix, limit_s(), streaming=True, max_misses=max_misses
        )

    def require_sound(self, run: Run) -> None:
        errors = [outcome.error for outcome in run.outcomes if outcome.error]
        if (errors or run.went_silent) and not any(outcome.finished for outcome in run.outcomes):
            said = " ".join(errors[0].split())[:200] if errors else "requests were left unfinished"
            raise HeadwayError(f"{self.server.address} answered no request for '{self.name}': {said}")
