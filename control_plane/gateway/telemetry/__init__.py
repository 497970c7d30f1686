"""Where each request is written down."""
