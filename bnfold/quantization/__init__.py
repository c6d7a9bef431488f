"""Prepares a model for onnxruntime's quantizer, and chooses by measuring how to quantize it."""
