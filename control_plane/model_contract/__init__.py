"""What the gateway, the tuner, export and the engine agree on."""
