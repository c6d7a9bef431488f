"""Prepares a model for an NPU, whose compiler needs fixed shapes and quantizes every tensor."""
