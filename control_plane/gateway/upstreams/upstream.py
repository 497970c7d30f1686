"""What the gateway needs of a server that runs models, and what such a server says of each model."""

import abc
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NoReturn

from control_plane.errors import brief, suggest
from control_plane.gateway.errors import Invalid, Unsupported
from control_plane.gateway.requests.request import ResponseChunk, SubRequest
from control_plane.gateway.requests.tensors import TensorRequest
from control_plane.model_contract.hints import Adjustment, SchedulingHints
from control_plane.scheduling.admission.queue import Capacity, llm_in_flight
from control_plane.scheduling.admission.slots import ServerLoad
from control_plane.scheduling.control.feedback import Setting
from control_plane.triton.configs import ModelConfig

Metadata = tuple[tuple[str, str], ...]


class Task(enum.Enum):
    """What a model can be asked for, beside plain tensors. A value completes "this is not ... model"."""

    GENERATE = "a text generation"
    EMBED = "an embedding"
    RERANK = "a reranking"
    TRANSCRIBE = "a transcription"


@dataclass(frozen=True)
class TensorSpec:
    datatype: str
    dims: tuple[int, ...]  # with the batch dimension, if there is one
    is_shape_tensor: bool


@dataclass(frozen=True)
class ModelInfo:
    """A model's capabilities. Code above the upstreams asks for these, and never for its kind."""

    name: str
    config: ModelConfig
    versions: tuple[str, ...]
    fingerprint: str  # the same on every gateway
    tasks: frozenset[Task]
    inputs: Mapping[str, TensorSpec]
    parallel_rows: int  # what it works on at once
    limit_rows: int  # what is best kept in flight
    # It may answer a request many times.
    streams: bool = False
    # The server joins requests into batches, so what is in flight counts in rows.
    batches: bool = False
    # The most rows in a request, or 0 for a model without a batch dimension; and the rows of a full batch.
    max_rows: int = 0
    batch_rows: int = 1
    # Whether requests can be merged at all, and up to how many rows that is known to change no answer.
    can_merge: bool = False
    safe_merge_rows: int = 0
    # It pauses less urgent work by itself.
    preempts: bool = False
    # Its batcher can sleep on queued work, until a new request wakes it.
    may_stall: bool = False
    # The other models that its answers depend on, with an ensemble's members in their order.
    needs: tuple[str, ...] = ()
    # The one of those that is only a part of it, and of no use to clients.
    encoder: str = ""
    # For a model with sequences: which model keeps their state, and for how long when they are idle.
    state_holder: str = ""
    sequence_idle_s: float = 0.0
    # How long a request may wait in the queue, if that is limited, and whether it may ask for less.
    queue_timeout_s: float | None = None
    allows_timeout_override: bool = False
    # The settings that it can change while it runs, as configured. Such a model also reports on its steps,
    # and rests when told to.
    adjustable: Mapping[Setting, int] = field(default_factory=dict)
    max_context_tokens: int | None = None
    # It has no sampling options but those of `model_contract.sampling`, so the gateway can check them.
    has_known_options: bool = False
    # It always marks an answer's last response, so one that lacks the mark was cut off.
    marks_last_response: bool = False
    # It can be asked, by a request, to end another.
    cancels_by_name: bool = False
    # It cannot be asked for an answer of no stated length.
    needs_max_tokens: bool = False
    # What it reads of a request's urgency: all the hints, or only the one parameter that is named.
    hints: Literal["all", "headway_priority", "priority", ""] = ""
    # Its server speaks OpenAI's protocol, so clients' bodies go to it unread. What it lists of the model.
    passes_through: bool = False
    listing: Mapping[str, object] = field(default_factory=dict)

    @cached_property
    def generates(self) -> bool:
        return Task.GENERATE in self.tasks

    @cached_property
    def reads_text(self) -> bool:
        return bool(self.tasks - {Task.TRANSCRIBE})

    def capacity(self, max_in_flight: int | None = None, slots: int | None = None) -> Capacity:
        """`slots` is how many generations its server was found to run at once."""
        parallel, limit = self.parallel_rows, self.limit_rows
        if slots and self.generates:
            parallel, limit = slots, llm_in_flight(slots)
        limit = max_in_flight or limit
        return Capacity(limit, min(parallel, limit), self.streams, self.preempts)

    def require(self, task: Task) -> None:
        if task not in self.tasks:
            raise Invalid(f"'{self.name}' is not {task.value} model", parameter="model")

    def single_shape(self, name: str) -> list[int]:
        """Of an input that holds one value."""
        return [1] * len(self.inputs[name].dims)

    def timeout_s(self, request: TensorRequest | None) -> float | None:
        if self.queue_timeout_s is None:
            return None
        asked_us = request.parameters.get("timeout") if request and self.allows_timeout_override else None
        asked_s = asked_us / 1e6 if type(asked_us) is int and asked_us > 0 else None
        return min(filter(None, (self.queue_timeout_s, asked_s)), default=None)

    def checked_rows(self, request: TensorRequest) -> int:
        """Refuses a wrong shape at once, as the server would only after the wait. Returns its rows."""
        rows, max_rows = 1, self.max_rows
        for name, datatype, shape, _, _ in request.inputs:
            if not (spec := self.inputs.get(name)):
                raise Invalid(
                    f"the model '{self.name}' has no input {brief(name)}: {suggest(name, self.inputs)}"
                )
            if datatype != spec.datatype:
                raise Invalid(f"the input '{name}' must be {spec.datatype}, not {brief(datatype)}")
            if spec.is_shape_tensor:
                continue
            fits = len(shape) == len(spec.dims)
            for size, wanted in zip(shape, spec.dims, strict=False):
                if size != wanted != -1 or size < 0:
                    fits = False
            if not fits:
                raise Invalid(f"the input '{name}' must have the shape {list(spec.dims)}, not {shape[:9]}")
            if max_rows:
                rows = shape[0]
        if max_rows and not 0 < rows <= max_rows:
            raise Invalid(f"the batch size must be from 1 to {max_rows} for '{self.name}', not {rows}")
        return rows


@dataclass(slots=True)
class Call:
    model: ModelInfo
    request: SubRequest
    hints: SchedulingHints
    metadata: Metadata
    on_chunk: Callable[[ResponseChunk], None]
    is_retry: bool = False


class Upstream(abc.ABC):
    """Every method fails with a `RequestError`. A fallback needs only the first two."""

    # What `read_load` last found, on a server that reports it.
    slots: int | None = None
    server_load: ServerLoad | None = None
    metrics = ""

    @abc.abstractmethod
    async def infer(self, call: Call) -> None:
        """Returns when the answer is complete. Cancelling it cancels the work."""

    @abc.abstractmethod
    async def close(self) -> None: ...

    # What a replica needs too.

    async def is_live(self, timeout_s: float | None = None) -> bool:
        """A server that stays silent raises `DeadlinePassed`."""
        self._lacks("be probed")

    async def models(self, *, loading: bool = False) -> set[str]:
        """Those that are ready, or else those that are being loaded."""
        self._lacks("list its models")

    async def is_ready(self, model: str) -> bool:
        self._lacks("be asked for a model")

    async def describe(self, model: str) -> ModelInfo:
        self._lacks("describe a model")

    async def sign_of_life(self, model: ModelInfo) -> None:
        """Returns once the model is seen to work, for anyone. Of a hung one, it never does."""
        self._lacks("watch a model")

    def abandon(self, model: str | None = None) -> None:
        """Ends the open calls with `Unavailable`: all of them, or a model's first tries."""
        self._lacks("abandon calls")

    # What only some servers can do.

    async def forward(self, method: str, request: bytes) -> bytes:
        """Makes one of KServe's calls other than inference."""
        self._lacks(f"answer {method}")

    async def load(self, model: str, config: ModelConfig, timeout_s: float) -> None:
        self._lacks("load a config")

    async def adjust(self, model: str, adjustment: Adjustment) -> None:
        self._lacks("adjust a model")

    async def read_load(self) -> None:
        return

    async def batches(self) -> Mapping[tuple[str, str, int], int]:
        """How many it has run, by model, version and size."""
        return {}

    async def memory_bytes(self, model: str) -> int:
        """0 if it is not known."""
        return 0

    def _lacks(self, ability: str) -> NoReturn:
        raise Unsupported(f"this kind of server cannot {ability}")
