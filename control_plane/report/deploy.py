"""The commands that put a tuned config into service."""

import shlex
from collections.abc import Sequence

from control_plane.triton.repository import Repository
from control_plane.tuning.result import TuneResult


def deploy_commands(result: TuneResult, sla_options: Sequence[str]) -> list[tuple[str, str]]:
    """Each with its label. `sla_options` are the tune's own `--sla`; a tune over gRPC has none."""
    if not result.config:
        return []
    model, root = result.setup.model, result.config.parents[2]
    where = ["--repository", str(root), "--config-name", result.config.stem]
    apply = shlex.join(["headway", "apply", "--model", model, *where])
    # A folder that holds only results has no model to start, but `apply` can read configs from it.
    if not (sla_options and root.is_dir() and model in Repository(root).models()):
        return [("Deploy", f"{apply}  # to a running gateway")]
    serve = ["headway", "serve", *_repeated("--sla", sla_options)]
    serve += _repeated("--model", [model, *result.together_with])
    return [("Deploy", shlex.join([*serve, *where])), ("Or, if serving", apply)]


def _repeated(flag: str, values: Sequence[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]
