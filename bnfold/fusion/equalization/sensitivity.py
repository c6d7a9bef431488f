"""Predicts how much noise in each channel affects the model's outputs."""

import numpy as np

from bnfold.fusion.equalization.matrices import backward, over_taps
from bnfold.fusion.equalization.network import ChannelNetwork, LinearStep, Pointwise
from bnfold.fusion.equalization.statistics import SHARES, Statistics
from bnfold.graph.dtypes import Array

_TINY = 1e-30
_NUDGE = 1e-3
# The lowest sensitivity, as a share of the tensor's median: a channel predicted to be dead may not be.
_FLOOR = 1e-3


def sensitivities(network: ChannelNetwork, statistics: Statistics) -> Array:
    """Predict each channel's sensitivity to noise.

    That is the noise-to-signal ratio at the model's outputs when noise of variance 1 is added to the channel.
    """
    sensitivity = np.zeros(network.count)
    for step in reversed(network.steps):
        after, variance = sensitivity[step.outputs], statistics.variance[step.outputs]
        if not after.any():  # an output, or the input of something unknown
            after += 1 / (variance.sum() + _TINY)
        if isinstance(step, LinearStep):
            np.add.at(sensitivity, step.inputs, before_layer(step, after, statistics.variance[step.inputs], variance))
        else:
            for position, operand in enumerate(step.operands):
                np.add.at(sensitivity, operand, after * squared_slopes(step, position, statistics))
        sensitivity[step.outputs] = after + _FLOOR * np.median(after)
    return sensitivity


def before_layer(layer: LinearStep, after: Array, input_variance: Array, output_variance: Array) -> Array:
    """Propagate sensitivities g backward through a layer: g[i] = c * sum over o of W[o, i]^2 * g[o].

    This treats the inputs as independent, which they are not. The factor c keeps the noise-to-signal ratio the same on
    both sides of the layer, so that the error of this approximation doesn't grow with depth.
    """
    before = backward(over_taps(np.add, np.square(layer.matrix.read())), after)
    return np.asarray(before * (after @ output_variance + _TINY) / (before @ input_variance + _TINY))


def squared_slopes(step: Pointwise, position: int, statistics: Statistics) -> Array:
    """The mean of (d result / d operand)^2 over each channel's values."""
    operands = [statistics.values[operand].astype(np.float64) for operand in step.operands]
    nudge = _NUDGE * np.abs(operands[position]).max(1, keepdims=True) + _TINY
    nudged = [values + nudge * (at == position) for at, values in enumerate(operands)]
    slopes = (step.function(*nudged) - step.function(*operands)) / nudge
    return np.asarray(np.square(slopes) @ SHARES)
