"""Where a model runs while it is measured. A Triton is Headway's own, or a borrowed one."""

import contextlib
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from tritonclient.utils import InferenceServerException

from control_plane.errors import BadInput, HeadwayError
from control_plane.gpus import gpus
from control_plane.load.driver import Run, Server
from control_plane.load.kserve_http import MAX_CONNECTIONS, TRITON_CONNECTIONS, allow_connections
from control_plane.machine import uninterrupted
from control_plane.spec.mix import Mix
from control_plane.spec.units import format_duration
from control_plane.triton.configs import (
    Engine,
    ModelConfig,
    copy_of,
    engine_of,
    is_vllm,
    moved_to_gateway,
    parameter,
    uncached,
)
from control_plane.triton.connection import CONTROL_TIMEOUT_S, LoadFailed, Triton, model_error
from control_plane.triton.provenance import portable
from control_plane.triton.server.callee_loader import CalleeLoader
from control_plane.triton.server.devices import placed
from control_plane.triton.server.process import TritonServer
from control_plane.tuning.job import Job
from control_plane.tuning.live.trial_gateway import TrialGateway
from control_plane.tuning.parts import Configs, Parts
from control_plane.tuning.route import Route

TOLERATED_FAILURES = 0.25
_RESTORE_TRIES = 3
# A model is taken to hang after a silence of a few times its target, within these bounds.
_MIN_SILENCE_S, _MAX_SILENCE_S = 30.0, 120.0


class Rejected(HeadwayError):
    """The model answered with an error, and is still running."""

    def __init__(self, summary: str, model_error: str = "") -> None:
        super().__init__(f"{summary}: {model_error}" if model_error else summary)
        self.model_error = model_error


class Deployment(ABC):
    triton: Triton
    metrics_url: str | None
    http_address: str | None = None  # Triton's own, where it is known
    # How long open requests may finish when a run ends early.
    drain_s = 0.0

    def __init__(self, job: Job) -> None:
        self.job = job
        allow_connections()  # before any server starts, since each takes its limit from this process
        self.gateway: TrialGateway | None = None
        self._front, self._workers = ExitStack(), 1
        self.callees: dict[str, CalleeLoader] = {}  # by each model that has been inspected

    @property
    def triton_version(self) -> str:
        return self.triton.version

    @property
    def is_healthy(self) -> bool:
        return self.triton.healthy

    @abstractmethod
    def inspect(self, model: str, timeout_s: float) -> Parts:
        """Starts or connects, and reads the configs of the model and of all that it calls."""

    @abstractmethod
    def deploy(self, configs: Configs, mix: Mix | None, timeout_s: float) -> None:
        """With a mix, behind a gateway."""

    @abstractmethod
    def close(self) -> None: ...

    def server(self, mix: Mix, route: Route | None = None) -> Server:
        route, grpc_address, http_address = route or Route(), self.triton.grpc_address, self.http_address
        if self.gateway and route.way != "triton":
            grpc_address, http_address = self.gateway.addresses["grpc"], self.gateway.addresses["http"]
        server = Server(grpc_address, self._silence_s(mix), lambda: self.is_healthy, self.drain_s)
        server = replace(server, driver_processes=route.processes)
        if http_address and route.way != "gateway_grpc":
            limit = TRITON_CONNECTIONS if route.way == "triton" else MAX_CONNECTIONS * route.processes
            return replace(server, address=http_address, speaks_http=True, max_connections=limit)
        return server

    def use_workers(self, workers: int, mix: Mix) -> None:
        """For the gateway that runs, if one does, and for all that follow."""
        is_changed, self._workers = workers != self._workers, workers
        if is_changed and self.gateway:
            self._stop_gateway()
            self._start_gateway(mix)
            self._wait_for_gateway()

    def require_sound(self, run: Run, mix: Mix, tolerated: float = TOLERATED_FAILURES) -> None:
        """Raises if the model has crashed or hangs, or failed more than this share of requests."""
        failures = [outcome.failure for outcome in run.outcomes if outcome.failure]
        said, model = model_error(failures[0])[:400] if failures else "", self.job.model
        try:
            self.require_running()
        except HeadwayError as error:
            raise HeadwayError(f"{error}; a request got: {said}" if said else str(error)) from None
        if run.went_silent:
            silence = format_duration(self.server(mix).timeout_s)
            raise HeadwayError(f"'{model}' hangs: it answered nothing for {silence}. {said}".strip())
        if len(failures) > tolerated * len(run.outcomes):
            raise Rejected(f"'{model}' failed {len(failures)} of {len(run.outcomes)} requests", said)

    def require_running(self) -> None:
        self.triton.require_running()
        if not self.triton.healthy:
            words = self.triton.last_words()
            raise HeadwayError(
                f"a process of '{self.job.model}' in Triton has died, by a crash or for lack of memory"
                + (f"; Triton's last words: {words}" if words else "")
            )
        if self.gateway:
            self.gateway.require_running()

    def _silence_s(self, mix: Mix) -> float:
        return min(max(3 * mix.first_output_s, _MIN_SILENCE_S), _MAX_SILENCE_S)

    def _start_gateway(self, mix: Mix | None) -> None:
        if mix:
            root = self.job.repository.root if self.job.repository else None
            self.gateway = TrialGateway(self.triton.grpc_address, mix, root, self._workers, self._front)

    def _wait_for_gateway(self) -> None:
        for model in self.callees:
            if self.gateway:
                self.gateway.wait_until_serving(model)

    def _stop_gateway(self) -> None:
        self.gateway = None
        self._front.close()

    def _served(self, model: str) -> Configs:
        config = self.triton.config(model)
        called = [step.model_name for step in config.ensemble_scheduling.step]
        called += [encoder] if engine_of(config) and (encoder := parameter(config, "encoder")) else []
        configs: Configs = {}
        for name in called:
            configs |= self._served(name)
        return configs | {model: config}


class OwnDeployment(Deployment):
    """Starts afresh for each config, since a reload would hold two copies of the model, and can hang."""

    _server: TritonServer | None = None
    _used = False

    def inspect(self, model: str, timeout_s: float) -> Parts:
        repository = self.job.repository
        assert repository
        request = self.job.request
        self.callees[model] = CalleeLoader(model, repository, request.name, request.triton_binary)
        if not self._server:
            self._start()
        files = {
            name: placed(repository, name, repository.config(name), self.job.request.triton_binary)
            for name in repository.with_dependencies([model], bls=False)
        }
        # A large model takes minutes to load, and its config has nothing for Triton to complete.
        if engine_of(files[model]) or (is_vllm(files[model]) and files[model].input):
            return Parts(files, {name: _with_gpus_listed(config) for name, config in files.items()})
        self._used = True
        self.callees[model].load(self.triton, timeout_s)
        self.triton.load(model, timeout_s=timeout_s)
        served = self._served(model)
        return Parts(
            {name: _to_write(repository.config(name), config) for name, config in served.items()}, served
        )

    def deploy(self, configs: Configs, mix: Mix | None, timeout_s: float) -> None:
        if self._used:
            self.close()
            self._start()
        self._used = True
        self._start_gateway(mix)

        def load(name: str) -> None:
            # As `serve` would load it.
            config = moved_to_gateway(configs[name]) if mix else configs[name]
            self.triton.load(name, uncached(config), timeout_s)

        ensembles = [name for name, config in configs.items() if config.HasField("ensemble_scheduling")]
        pool = ThreadPoolExecutor()
        try:
            list(pool.map(load, [name for name in configs if name not in ensembles]))
        finally:
            pool.shutdown(wait=False)
        for callees in self.callees.values():
            callees.load(self.triton, timeout_s)
        for name in ensembles:
            load(name)
        self._wait_for_gateway()

    def close(self) -> None:
        self._stop_gateway()
        if self._server:
            # Nothing in it is worth an orderly stop, which takes seconds.
            self._server.stop(at_once=True)

    def _start(self) -> None:
        assert self.job.repository
        self._server = TritonServer(self.job.repository.root, binary=self.job.request.triton_binary)
        self._server.start()
        self.triton, self.metrics_url = self._server, self._server.metrics_url
        self.http_address = self._server.http_address


class BorrowedDeployment(Deployment):
    """Gives every model its original config back, however the work ends."""

    # Triton 2.51 may never let go of a model after a cancelled call.
    drain_s = 5.0

    def __init__(self, job: Job, address: str) -> None:
        super().__init__(job)
        self.triton, self.metrics_url = Triton(address), job.request.triton_metrics
        self._client = self.triton.connect()
        self._original: Configs = {}
        self._loaded: Configs = {}
        self._were_unloaded: list[str] = []
        # Even one that is back at its own settings lacks its record of the tune and the apply behind them.
        self._reloaded: set[str] = set()

    def inspect(self, model: str, timeout_s: float) -> Parts:
        self.callees[model] = CalleeLoader(model)
        before = self.triton.models()

        def load(name: str) -> None:
            if name in before and not before[name] and name not in self._were_unloaded:
                self._were_unloaded.insert(0, name)
                self.triton.load(name, timeout_s=timeout_s)

        load(model)
        if engine_of(config := self.triton.config(model)):
            load(parameter(config, "encoder"))
        original = self._served(model)
        # Triton loads an ensemble's members with it.
        self._were_unloaded += [
            name for name in original if not before.get(name) and name not in self._were_unloaded
        ]
        served = {name: portable(config) for name, config in original.items()}
        self._original, self._loaded = original | self._original, served | self._loaded
        return Parts(served, served)

    def deploy(self, configs: Configs, mix: Mix | None, timeout_s: float) -> None:
        self._stop_gateway()
        for name, config in configs.items():
            if (wanted := uncached(config)) != (earlier := self._loaded[name]):
                # Noted first, since a load goes on in the server after its caller is interrupted.
                self._loaded[name], is_first = wanted, name not in self._reloaded
                self._reloaded.add(name)
                try:
                    self._reload(name, wanted, timeout_s)
                except BadInput:
                    self._loaded[name] = earlier
                    self._reloaded -= {name} if is_first else set()
                    raise
                except LoadFailed:
                    self._loaded[name] = None
                    raise
        self._start_gateway(mix)
        self._wait_for_gateway()

    def close(self) -> None:
        with uninterrupted(), self._client:
            self._stop_gateway()
            changed = [name for name in self._original if name in self._reloaded - {*self._were_unloaded}]
            errors = [error for name in changed if (error := self._restore(name))]
            for name in (
                *self._were_unloaded,
                *(name for own in self.callees.values() for name in own.loaded),
            ):
                with contextlib.suppress(InferenceServerException):
                    self._client.unload_model(name, client_timeout=CONTROL_TIMEOUT_S)
        if errors:
            raise HeadwayError(
                f"the server did not take its original config back, so load it again: {errors[0]}"
            )

    def _reload(self, name: str, config: ModelConfig, timeout_s: float) -> None:
        # An LLM sizes its KV cache by what is free of a GPU, so it must not load beside its first copy.
        on_gpu = any(group.kind == group.KIND_GPU for group in config.instance_group)
        if is_vllm(config) or (on_gpu and engine_of(config) is Engine.DECODER):
            try:
                self.triton.unload(name)
            except InferenceServerException as error:
                raise BadInput(f"cannot unload '{name}': {error.message()[:200]}") from None
        self.triton.load(name, config, timeout_s)

    def _restore(self, name: str) -> HeadwayError | None:
        for tries in range(1, _RESTORE_TRIES + 1):
            try:
                self._reload(name, self._original[name], self.job.request.load_timeout_s)
                return None
            except HeadwayError as error:
                if tries == _RESTORE_TRIES or not isinstance(error, LoadFailed):
                    return error
                time.sleep(1)
        return None


def deployment_for(job: Job) -> Deployment:
    return BorrowedDeployment(job, job.request.triton) if job.request.triton else OwnDeployment(job)


def _to_write(file: ModelConfig, served: ModelConfig) -> ModelConfig:
    """A file that leaves its tensors or its batch size to Triton cannot take tuned settings as it is."""
    is_whole = file.input and file.output and (file.backend or file.platform)
    return file if is_whole and file.max_batch_size == served.max_batch_size else portable(served)


def _with_gpus_listed(config: ModelConfig) -> ModelConfig:
    listed = copy_of(config)
    for group in listed.instance_group:
        if group.kind == group.KIND_GPU and not group.gpus:
            group.gpus[:] = range(len(gpus()))
    return listed
