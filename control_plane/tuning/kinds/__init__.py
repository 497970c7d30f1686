"""What differs between kinds of model. `opening` is the one place that picks a kind."""
