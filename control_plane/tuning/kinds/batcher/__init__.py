"""A model under Triton's own schedulers, or an ensemble of them."""
