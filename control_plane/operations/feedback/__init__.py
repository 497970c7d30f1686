"""Watching the traffic, and adjusting to it."""
