"""Runs a model on a real server, and sends it load."""
