"""Headway's step policy inside vLLM: `--scheduler-cls control_plane.vllm.Scheduler`.

It runs in vLLM's environment, so it needs nothing but vLLM and the standard library.
"""

from typing import Any

from control_plane.model_contract.vllm import KNOWN_VERSIONS, is_known


class Scheduler:
    """Calling it makes a subclass of the scheduler that vLLM would have used, or else that one itself."""

    def __new__(cls, vllm_config: Any, *arguments: Any, **named: Any) -> Any:
        import vllm
        from vllm.logger import init_logger
        from vllm.v1.core.sched.async_scheduler import AsyncScheduler
        from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler

        # Only names under vLLM's own reach its log.
        log = init_logger("vllm.headway")
        stock = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else SyncScheduler
        if is_known(vllm.__version__):
            from control_plane.vllm.steering import Steering, obstacle

            steered = type("HeadwayScheduler", (Steering, stock), {})(vllm_config, *arguments, **named)
            steered.is_steering = not (trouble := obstacle(steered))
        else:
            steered = stock(vllm_config, *arguments, **named)
            trouble = f"it knows vLLM {' and '.join(KNOWN_VERSIONS)}, and this is {vllm.__version__}"
        if trouble:
            log.warning("Headway's scheduler is off, and vLLM schedules as usual: %s", trouble)
        else:
            log.info("Headway's scheduler orders the requests that have its hints")
        return steered
