"""Step policies. Each offers requests to the batch in its own order, within its own budget."""

from control_plane.scheduling.steps.policies.baselines import (
    Fair,
    MemorySla,
    NestedWait,
    Orca,
    Sarathi,
    Slai,
    Static,
    Vllm,
)
from control_plane.scheduling.steps.policies.headway import Headway
from control_plane.scheduling.steps.policies.policy import Policy

DEFAULT_POLICY = "headway"
POLICIES: dict[str, type[Policy]] = {
    "headway": Headway,
    "static": Static,
    "orca": Orca,
    "vllm": Vllm,
    "sarathi": Sarathi,
    "memory-sla": MemorySla,
    "fair": Fair,
    "slai": Slai,
    "wait": NestedWait,
}
