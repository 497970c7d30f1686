"""Measures an LLM's steps from outside, by the times of its tokens alone."""

import itertools
import time
from dataclasses import replace
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from control_plane.load.calls import Outcome
from control_plane.load.driver import Run
from control_plane.tuning.budget import Budget
from control_plane.tuning.live.live_model import LiveModel
from control_plane.tuning.simulation.costs import StepCost

UNKNOWN_CONTEXT_TOKENS = 131_072
_PROFILE_SHARE, _MAX_PROFILE_S = 0.15, 40
_SHORT_PROMPT_TOKENS, _OUTPUT_TOKENS, _REPEATS = 4, 16, 3


class Steps(NamedTuple):
    cost: StepCost
    max_measured: int  # streams at once
    slots: int | None  # if it was seen to run no more than so many


def measure_steps(model: LiveModel[Any], widest: int, budget_tokens: int, budget: Budget) -> Steps:
    """A lone prompt's TTFT is a step of that many tokens, and a crowd's TPOT one of that many decodes."""
    ends_at = time.monotonic() + min(_PROFILE_SHARE * budget.total_s, _MAX_PROFILE_S)
    usual, long = np.percentile(model.draw(1000).prompt_tokens, [50, 99]).astype(int).tolist()
    longest = min(max(long, 64), budget_tokens, model.maker.limits.total_tokens - _OUTPUT_TOKENS)
    ttfts_s = {
        tokens: median(crowd(model, 1, tokens, 1, budget)[0].first_output_s for _ in range(_REPEATS))
        for tokens in (_SHORT_PROMPT_TOKENS, min(usual, longest), longest)
    }
    rows, size, measured, took_s, slots = [], 1, 1, 0.0, None
    while size <= widest and not slots and (size == 1 or time.monotonic() + 2 * took_s < ends_at):
        began_at = time.monotonic()
        for tokens in (_SHORT_PROMPT_TOKENS, min(usual, longest)):
            # Long enough for the first to be still decoding while the last is timed.
            outputs = _OUTPUT_TOKENS + size * tokens // budget_tokens
            outcomes = crowd(model, size, tokens, outputs, budget)
            if tokens == _SHORT_PROMPT_TOKENS and (slots := _slots_shown(model, outcomes, budget)):
                break
            last = max(outcomes, key=lambda outcome: outcome.first_output_s)
            rows.append((last.tpot_s, size, 0, size * (tokens + outputs // 2), 0))
        measured, size, took_s = slots or size, 2 * size, time.monotonic() - began_at
    transport_s = max(0.0, ttfts_s[_SHORT_PROMPT_TOKENS] - rows[0][0])
    rows += [(max(s - transport_s, rows[0][0]), 0, tokens, 0, tokens**2) for tokens, s in ttfts_s.items()]
    table = np.array(rows).clip(min=0) + np.array([1e-6, 0, 0, 0, 0])
    return Steps(StepCost.fit(table[:, 0], table[:, 1:], transport_s), measured, slots)


def crowd(
    model: LiveModel[Any], size: int, prompt_tokens: int, output_tokens: int, budget: Budget
) -> list[Outcome]:
    output_tokens = min(output_tokens, model.maker.limits.total_tokens - prompt_tokens)
    prompts, outputs = np.full(size, prompt_tokens), np.full(size, output_tokens)
    schedule = replace(model.draw(size), prompt_tokens=prompts, output_tokens=outputs)
    return model.probe(model.probe_calls(schedule), size, budget).outcomes


def warm_up(model: LiveModel[Any], budget: Budget) -> None:
    crowd(model, 4, _SHORT_PROMPT_TOKENS, 2, budget)


def breakdown(run: Run) -> tuple[dict[int, int], dict[str, float]]:
    return {}, {
        "to the first token": 1e3 * fmean(outcome.first_output_s for outcome in run.finished),
        "decode": 1e3 * fmean(outcome.last_at - (outcome.first_at or 0) for outcome in run.finished),
    }


def _slots_shown(model: LiveModel[Any], outcomes: list[Outcome], budget: Budget) -> int | None:
    """Streams may also fail to overlap for having come one after another. Longer ones then overlap more."""
    size, outputs = len(outcomes), _OUTPUT_TOKENS
    while (overlap := _most_at_once(outcomes)) < size:
        outcomes = crowd(model, size, _SHORT_PROMPT_TOKENS, outputs := 4 * outputs, budget)
        if _most_at_once(outcomes) <= overlap and outputs > 4 * _OUTPUT_TOKENS:
            return overlap
    return None


def _most_at_once(outcomes: list[Outcome]) -> int:
    """Of the middles of the streams, since one's last token and the next's first can arrive in any order."""
    edges = []
    for outcome in outcomes:
        first_at = outcome.first_at or outcome.last_at
        margin_s = (outcome.last_at - first_at) / 8
        edges += [(first_at + margin_s, False), (outcome.last_at - margin_s, True)]
    return max(itertools.accumulate(-1 if ends else 1 for _, ends in sorted(edges)))
