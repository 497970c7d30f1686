"""Profile, fit, simulate, search and verify."""
