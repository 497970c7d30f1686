"""What the tuner and the gateway must know of Headway's scheduler for vLLM."""

from typing import Any

from control_plane.model_contract.hints import PREFIX

SCHEDULER_CLASS = "control_plane.vllm.Scheduler"
# vLLM promises nothing of its scheduler's insides, so each version is read and tested before it is listed.
KNOWN_VERSIONS = ("0.32",)
# A request with this key asks the scheduler to say that it is there. No other route leads into it.
DESCRIBE = f"{PREFIX}describe"
ASKING_FOR_SCHEDULER = {"prompt": "a", "max_tokens": 1, "vllm_xargs": {DESCRIBE: 1}}


def is_known(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in KNOWN_VERSIONS


def scheduler_slots(answer: Any) -> int | None:
    """From the completion that answers `ASKING_FOR_SCHEDULER`. None if the scheduler is not there."""
    try:
        return max(int(answer["kv_transfer_params"][DESCRIBE]["slots"]), 1)
    except (LookupError, TypeError, ValueError):
        return None
