"""Step policies. Each offers requests to the batch in its own order, within its own budget."""

from control_plane.scheduling.steps.policies.deadlines import Fair, Slai
from control_plane.scheduling.steps.policies.headway import Headway
from control_plane.scheduling.steps.policies.memory_sla import MemorySla
from control_plane.scheduling.steps.policies.plain import Orca, Sarathi, Static, Vllm
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.policies.wait import NestedWait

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
