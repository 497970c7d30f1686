"""Decisions that are made from recent requests."""
