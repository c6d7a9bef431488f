"""Runs models, or parts of them, and judges nothing."""
