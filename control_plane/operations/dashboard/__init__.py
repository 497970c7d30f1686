"""The live page, and the routes that feed it."""
