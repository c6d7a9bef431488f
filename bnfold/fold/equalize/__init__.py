"""Moves a positive scale for each channel between layers, so that one int8 step for each tensor serves them all."""
