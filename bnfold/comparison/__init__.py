"""Measures how close, or how fast, one model is beside another."""
