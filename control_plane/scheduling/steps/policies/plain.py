"""The policies that know no targets."""

from control_plane.scheduling.steps.batch import Batch
from control_plane.scheduling.steps.policies.policy import Policy
from control_plane.scheduling.steps.pool import Pool


class Static(Policy):
    """Forms a batch, and runs it until every member is done."""

    reserves_answers, cuts_prompts = True, False
    _forming = True

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        newcomers = batch.next_waiting() if self._forming or not pool.running else []
        self._forming = bool(batch.prompts(pool.prefilling + newcomers, whole=True))
        if not self._forming:
            batch.decodes(pool.decoding)

    def is_steady(self, pool: Pool) -> bool:
        return bool(pool.decoding)


class Orca(Policy):
    """Advances every running request, then admits whole prompts."""

    reserves_answers, cuts_prompts = True, False

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        batch.decodes(pool.decoding)
        batch.prompts(pool.prefilling + batch.next_waiting(), whole=True)


class Vllm(Policy):
    """The original vLLM: a step of prompts alone whenever one fits, else one of decodes."""

    cuts_prompts = False

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        if not batch.prompts(pool.prefilling + batch.next_waiting(), whole=True):
            batch.decodes(pool.decoding)


class Sarathi(Policy):
    """Sarathi-Serve: all decodes, then begun prompts, then new ones, cut to a token budget."""

    def fill(self, batch: Batch, pool: Pool, now: float) -> None:
        batch.decodes(pool.decoding)
        batch.prompts(pool.prefilling + batch.next_waiting())
