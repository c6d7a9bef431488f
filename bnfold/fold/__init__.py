"""Moves per-channel affine maps through a graph, into the constants of its layers."""
