"""Rescales channels between layers, so that per-tensor int8 quantization suits all channels of a tensor.

In this package, a "scale" is the factor that a channel is multiplied by. The quantization scale is called the step.
"""
