"""Runs models, or parts of them."""
