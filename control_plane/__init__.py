"""Headway: the batching configuration that carries the most traffic within an SLA."""
