"""Figures about two models that are no verdict on them."""
