"""Decides whether two models compute the same. It imports no folding code, so it can catch its faults."""
