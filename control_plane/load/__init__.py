"""Open-loop load: arrivals, requests, the driver and its statistics."""
