"""Seeded cases for step policies: slow and fast machines, short and long lengths, tight and loose SLAs."""

import itertools
import random
from dataclasses import replace

import numpy as np

from control_plane.load.schedule import LengthLimits
from control_plane.scheduling.steps.policies import DEFAULT_POLICY, POLICIES
from control_plane.spec.mix import Mix
from control_plane.spec.sla import Targets
from control_plane.spec.workload import Lengths, Workload
from control_plane.tuning.commands.compare_policies import PolicyComparison
from control_plane.tuning.kinds.llm.performance import LlmPerformance, StepSettings
from control_plane.tuning.simulation.costs import Curve, StepCost

CONTEXT_TOKENS = 8192
RIVALS = [name for name in POLICIES if name != DEFAULT_POLICY]


def case(seed, requests=1000):
    dice = random.Random(seed)
    # A step's floor is the reading of the weights. The ridge is how many tokens take as long to compute.
    floor_s, ridge = dice.choice([0.004, 0.012, 0.035]), dice.choice([8, 30, 150])
    token_s, overlap = floor_s / ridge, dice.choice([0, 0.5, 1])
    knots = (0.0, float(ridge), float(CONTEXT_TOKENS))
    seconds = [floor_s + token_s * (tokens - overlap * min(tokens, ridge)) for tokens in knots]
    jitter = np.exp(np.random.default_rng(seed).normal(0, dice.choice([0, 0.03, 0.08]), 997)).tolist()
    cost = StepCost(Curve(knots, tuple(seconds)), token_s / 5, token_s / 800, token_s / 4000, jitter)
    prompt, answer = dice.choice([32, 128, 700]), dice.choice([12, 40, 120])
    workload = Workload(
        prompt_tokens=Lengths(median=prompt, p95=prompt * dice.choice([2, 3])),
        output_tokens=Lengths(median=answer, p95=answer * dice.choice([2, 3])),
    )
    limits = LengthLimits(CONTEXT_TOKENS, generates=True)
    base = StepSettings(DEFAULT_POLICY, 128, 2048 if prompt > 200 else 512)
    performance = LlmPerformance(limits, base, dice.choice([40_000, 10**6]), dice.choice([3, 64]), cost=cost)
    attainment = dice.choice([0.99, 0.99, 0.95])
    comparison = PolicyComparison.of(
        performance, workload, Mix.single(Targets(attainment, 1)), {}, requests, seed
    )
    # The tightest TTFT leaves little room beyond what the longest prompts that count take alone.
    longest = np.quantile(comparison.schedule.prompt_tokens, attainment)
    alone_s = float(cost.tokens.at(longest)) + cost.chunk_attention_s * longest**2
    ttft_s, tpot_s = alone_s * dice.choice([1.3, 2, 4, 10]), floor_s * dice.choice([2, 3, 6, 15])
    return replace(comparison, mix=Mix.single(Targets(attainment, ttft_s, tpot_s)))


def settings_passing(comparison, rate_rps, names=RIVALS):
    """The settings of these policies that meet the SLA at this rate."""
    base = comparison.performance.base
    for name in names:
        budgets = [
            base.step_token_budget * 2 // 2**halvings
            for halvings in range(7 if POLICIES[name].cuts_prompts else 1)
        ]
        for budget, cap in itertools.product(budgets, (128, 16)):
            if comparison.passing(settings := StepSettings(name, cap, budget), comparison.schedule, rate_rps):
                yield settings
