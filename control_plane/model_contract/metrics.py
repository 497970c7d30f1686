"""An LLM's state on Triton's metrics page, whose own statistics cannot see into a decoupled model."""

LLM_METRIC_PREFIX = "headway_llm_"
LLM_METRICS = {
    "steps_total": "Steps run",
    "full_steps_total": "Steps that used their whole token budget",
    "step_seconds_total": "Time spent in steps",
    "step_requests_total": "Requests in steps, summed over the steps",
    "step_token_budget": "Most tokens in a step, as now in force",
    "step_tokens_total": "Prompt and decode tokens computed",
    "evictions_total": "Requests that lost their cache to more urgent ones",
    "running_requests": "Requests that hold a slot",
    "waiting_requests": "Requests that wait for a slot",
    "kv_used_tokens": "KV cache tokens that requests hold",
    "kv_capacity_tokens": "KV cache tokens in all",
    "prefix_cache_tokens": "Tokens in the prefix cache",
    "cached_tokens_total": "Prompt tokens that came from the prefix cache",
    "max_step_prompts": "Most prompts that can share a step",
    "context_tokens": "Most tokens of prompt and answer in one request",
}
