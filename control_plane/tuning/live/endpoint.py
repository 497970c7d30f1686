"""A model that takes load: a `LiveModel`, whose settings can be changed, or an LLM at a URL."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic

import numpy as np
import uvloop

from control_plane.errors import BadInput, HeadwayError
from control_plane.load.calls import Call
from control_plane.load.driver import Run, Server, closed_loop
from control_plane.load.makers import RequestMaker
from control_plane.load.openai_calls import CompletionMaker
from control_plane.load.schedule import Schedule, draw_schedule
from control_plane.load.texts import NO_TOKENIZER, TextMaker
from control_plane.model_contract.manifest import TOKENIZER_FILE
from control_plane.tuning.budget import Budget
from control_plane.tuning.job import Job
from control_plane.tuning.live.trial import judge, run_trial
from control_plane.tuning.request import TuneRequest
from control_plane.tuning.result import Setup, TrafficFacts, Trial
from control_plane.tuning.settings import AsItIs, Settings

URL_TIMEOUT_S = 60.0
# A URL's own limit is unknown, and it refuses what is too long.
_URL_CONTEXT_TOKENS = 1 << 20
_SAMPLE = 20_000


class Endpoint(ABC, Generic[Settings]):
    maker: RequestMaker
    previous: Settings  # those of an earlier tune, if there was one
    triton_version = ""

    def __init__(self, job: Job, *, streaming: bool) -> None:
        self.job, self.mix = job, job.mix(streaming=streaming)
        self.random = np.random.default_rng(job.request.seed)
        self.notes: list[str] = []

    @abstractmethod
    def server(self) -> Server: ...

    @abstractmethod
    def activate(self, settings: Settings, budget: Budget) -> None:
        """Puts the settings in force."""

    @abstractmethod
    def require_sound(self, run: Run) -> None:
        """Raises if the run shows a model that is broken, and not just slow."""

    @property
    def all_notes(self) -> list[str]:
        trace = self.job.workload.replay
        return list(dict.fromkeys([*(trace.notes if trace else ()), *self.notes]))

    def texts(self) -> TextMaker:
        if not (repository := self.job.exported):
            self.notes.append(NO_TOKENIZER)
        return TextMaker(repository.weights_folder(self.job.model) / TOKENIZER_FILE if repository else None)

    def draw(self, count: int, rate_rps: float = 1.0) -> Schedule:
        shares = [sla_class.share for sla_class in self.mix.classes]
        return draw_schedule(self.job.workload, self.maker.limits, count, rate_rps, self.random, shares)

    def calls(self, schedule: Schedule) -> list[Call]:
        return self.maker.calls(schedule, self.random, [()] * len(self.mix.classes))

    def probe_calls(self, schedule: Schedule) -> list[Call]:
        """For a closed loop, which cannot overload a model, so that none need be refused."""
        return self.calls(schedule)

    def try_rate(
        self, schedule: Schedule, limit_s: Callable[[], float], max_misses: Sequence[float] = ()
    ) -> tuple[Trial, Run]:
        """Call `require_sound` next. The limit is asked once the requests are made."""
        calls, streams = self.calls(schedule), self.maker.streams
        return self._watched(
            lambda: run_trial(
                self.server(), schedule, calls, self.mix, limit_s(), streaming=streams, max_misses=max_misses
            )
        )

    def try_callers(self, callers: int, seconds: float) -> tuple[Trial, Run]:
        calls, server = itertools.cycle(self.probe_calls(self.draw(max(2000, callers)))), self.server()

        def send() -> tuple[Trial, Run]:
            limit_s = seconds + server.timeout_s
            run = uvloop.run(closed_loop(server, calls, callers, send_s=seconds, limit_s=limit_s))
            return judge(run, len(run.outcomes) / run.seconds, self.mix, streaming=self.maker.streams), run

        return self._watched(send)

    def _watched(self, send: Callable[[], tuple[Trial, Run]]) -> tuple[Trial, Run]:
        """Sends a load, and adds to its trial whatever the server shows of its insides."""
        return send()


class UrlModel(Endpoint[AsItIs]):
    """An LLM at an OpenAI-compatible URL."""

    previous = AsItIs()

    def __init__(self, request: TuneRequest, url: str, key: str | None) -> None:
        if len(request.models) != 1:
            raise BadInput("--url needs one --model")
        if request.triton or request.input_data:
            raise BadInput("--url takes no --triton or --input-data")
        self._url, (self._name,) = url, request.models
        super().__init__(Job(request, self._name.replace("/", "--")), streaming=True)
        headers = (("authorization", f"Bearer {key}"),) if key else ()
        self.maker = CompletionMaker(self._name, self.texts(), _URL_CONTEXT_TOKENS, headers)

    def server(self) -> Server:
        return Server(self._url, URL_TIMEOUT_S)

    def activate(self, settings: AsItIs, budget: Budget) -> None:
        """It has none."""

    def require_sound(self, run: Run) -> None:
        errors = [outcome.error for outcome in run.outcomes if outcome.error]
        # A closed loop meets its limit just before the silence would have ended it.
        hangs = run.went_silent or run.seconds >= URL_TIMEOUT_S
        if (errors or hangs) and not run.finished:
            said = " ".join(errors[0].split())[:200] if errors else "requests were left unfinished"
            raise HeadwayError(f"{self._url} answered no request for '{self._name}': {said}")

    def setup(self, command: str) -> Setup:
        setup = setup_of(self.job, self, f"{command}-url-{self.job.request.name}")
        return replace(setup, hardware=f"the server at {self._url}", cores=None)


def setup_of(job: Job, endpoint: Endpoint[Any] | None, report_name: str) -> Setup:
    """Without an endpoint, of a model that could not be opened."""
    workload, trace = job.workload, job.workload.replay
    prompt_tokens = output_tokens = None
    if endpoint and endpoint.maker.has_tokens:
        sample = endpoint.draw(len(trace) if trace else _SAMPLE)
        prompt_tokens, output_tokens = float(sample.prompt_tokens.mean()), float(sample.output_tokens.mean())
    elif trace and trace.prompt_tokens is not None:
        prompt_tokens = float(trace.prompt_tokens.mean())
        output_tokens = 0.0 if trace.output_tokens is None else float(trace.output_tokens.mean())
    traffic = TrafficFacts(
        workload.description if prompt_tokens or trace else f"{workload.arrivals} arrivals",
        bool(endpoint and endpoint.maker.streams),
        prompt_tokens,
        output_tokens,
        trace.rate_rps if trace else None,
        trace.peak_factor if trace and trace.rate_rps else None,
    )
    return Setup(
        job.model,
        job.request.sla_mix.name,
        endpoint.mix if endpoint else job.request.sla_mix.mix(job.model, streaming=False),
        traffic,
        job.hardware,
        job.cores,
        endpoint.triton_version if endpoint else "",
        job.folder(job.model) / "reports" / report_name,
    )
