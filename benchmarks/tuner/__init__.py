"""The tuner against the truth, on models that only sleep."""
