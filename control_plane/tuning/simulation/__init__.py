"""Plays requests through measured costs, in simulated time."""
