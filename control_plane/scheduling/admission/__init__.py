"""Which request a gateway sends next, to where, and which it refuses."""
