"""The code that runs inside Triton. Stored `model.py` files import this folder's own modules by name."""
