"""Rescales channels between layers, so that one int8 scale suits all channels of a tensor."""
