"""Tries everything that a start needs, from the operating system up to each model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from control_plane.errors import HeadwayError
from control_plane.gpus import gpus
from control_plane.machine import available_memory_bytes, describe_hardware
from control_plane.native_build import HOW_TO_BUILD, NOT_BUILT, is_built, runnable_kernels
from control_plane.triton.callees import in_call_order
from control_plane.triton.layout import misplaced_config
from control_plane.triton.ragged import misplaced_flag_notes
from control_plane.triton.repository import DEFAULT_ROOT, Repository
from control_plane.triton.server.devices import describe_placement, placed
from control_plane.triton.server.host import Check, Host, check_port
from control_plane.triton.server.launch import own_binary


def diagnose(root: Path | None, models: Sequence[str], binary: Path | None) -> Iterator[Check]:
    own = own_binary(binary)
    host_checks = [Check("tritonserver", str(own))] if own else Host.inspect().checks()
    yield from host_checks
    if any(check.fix for check in host_checks):
        return
    yield Check("machine", f"{describe_hardware()}, {available_memory_bytes() / 1e9:.1f} GB available")
    yield _native_step()
    for port, flag in ((8000, "--http-port"), (8001, "--grpc-port"), (8002, "--metrics-port")):
        # Only `serve` needs these, and it may well be what is using them.
        yield replace(check_port("127.0.0.1", port, flag), fatal=False)
    yield from _start_and_load(
        Repository.open(root) if root or DEFAULT_ROOT.is_dir() else None, models, binary
    )


def _native_step() -> Check:
    if is_built():
        return Check("native LLM step", f"built, with the {runnable_kernels()[0]} kernels for this CPU")
    return Check("native LLM step", NOT_BUILT, HOW_TO_BUILD, fatal=False)


def _start_and_load(
    repository: Repository | None, models: Sequence[str], binary: Path | None
) -> Iterator[Check]:
    # Imported only on a host that passed: under NumPy 2, say, it may not import at all.
    from control_plane.triton.server.process import TritonServer

    if repository:
        repository.require(models)
    try:
        with TritonServer(repository.root if repository else None, binary=binary) as server:
            yield Check("Triton", f"{server.version}, started and answered")
            if repository is None:
                return
            for model in in_call_order(models, repository.callees) or repository.models():
                name = f"model {model}"
                try:
                    if repository.needs_export(repository.owner(model)):
                        yield Check(name, "not exported yet; it will be on first use")
                        continue
                    repository.with_dependencies([model], bls=False)
                    config = repository.config(model)
                    fitted = placed(repository, model, config, binary)
                    server.load(model, None if fitted == config else fitted)
                    server.unload(model)
                    yield Check(name, f"loads, {describe_placement(fitted)}" if gpus() else "loads")
                    for warning in _warnings(repository, model):
                        yield Check(name, "may not work as meant", warning, fatal=False)
                except HeadwayError as error:
                    yield Check(name, "broken", str(error))
    except HeadwayError as error:
        yield Check("Triton", "not starting", str(error))


def _warnings(repository: Repository, model: str) -> list[str]:
    parts = {name: repository.config(name) for name in repository.with_dependencies([model], bls=False)}
    misplaced = misplaced_config(repository.root / model)
    return [
        *([misplaced] if misplaced else []),
        *repository.callee_warnings(model),
        *misplaced_flag_notes(parts),
    ]
