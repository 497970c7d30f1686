from dataclasses import asdict

from control_plane.cli.common import (
    JsonOption,
    ModelsOption,
    RepositoryOption,
    TritonBinaryOption,
    print_json,
)
from control_plane.errors import HeadwayError


def doctor(
    models: ModelsOption = None,
    repository: RepositoryOption = None,
    triton_binary: TritonBinaryOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check that this machine can run Triton, and that the repository's models load."""
    from control_plane.triton.server.diagnosis import diagnose

    checks = []
    for check in diagnose(repository, models or [], triton_binary):
        checks.append(check)
        if not as_json:
            mark = "ok" if check.fix is None else "FAILED" if check.fatal else "warning"
            print(
                f"{mark:<8}{check.name}: {check.found}" + (f"; {check.fix}" if check.fix else ""), flush=True
            )
    failed = [check for check in checks if check.fix and check.fatal]
    if as_json:
        print_json(ok=not failed, checks=[asdict(check) for check in checks])
    if failed:
        raise HeadwayError(str(failed[0]))
