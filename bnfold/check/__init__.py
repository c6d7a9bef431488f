"""Decides whether two models compute the same. It knows nothing of how folds are made."""
