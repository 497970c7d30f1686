"""The way of a request, from its front end to an upstream."""
