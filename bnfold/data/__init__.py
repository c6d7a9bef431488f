"""Inputs for a model: random values, or the user's data."""
