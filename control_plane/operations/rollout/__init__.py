"""Changing a config while it serves."""
