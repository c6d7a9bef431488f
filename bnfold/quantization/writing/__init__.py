"""Helpers for writer.py. Each writes some nodes of the int8 model, in the form that the target runs fastest."""
