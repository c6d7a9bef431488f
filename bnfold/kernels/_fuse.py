"""Folds a normalization into the layer before it, with Arm Compute Library's order of operations:

    w' = (gamma * w) / sqrt(var + epsilon)
    b' = (b - mean) / sqrt(var + epsilon) * gamma + beta

Any other order, such as w * (gamma / std), changes the last bit of about one value in three.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bnfold.kernels import _arguments as arguments
from bnfold.kernels._arguments import Array
from bnfold.kernels._blocks import Scratch, along, blocks, store


class FusedConv(NamedTuple):
    """A layer's parameters, with a normalization folded into them."""

    weights: Array
    bias: Array


def scale_weights(weights: Array, gamma: Array, std: Array, out: Array) -> None:
    np.multiply(gamma, weights, out=out)
    np.divide(out, std, out=out)


def fold_bias(bias: Array, mean: Array, std: Array, gamma: Array, beta: Array) -> Array:
    folded: Array = (bias - mean) / std * gamma + beta
    return folded


def fuse_conv(
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mean: ArrayLike,
    var: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    epsilon: float = 1e-5,
    axis: int = 0,
    out: Array | None = None,
) -> FusedConv:
    """Folds a batch normalization into a layer, and returns the new weights and bias.

    `axis` is the axis of `weights` that holds the output channels.
    """
    weights = arguments.tensor("weights", weights)
    axis = arguments.channel_axis(axis, "weights", weights)
    channels = (weights.shape[axis],)
    work, (bias, mean, var, gamma, beta) = arguments.widened(
        weights,
        arguments.optional("bias", bias, channels, 0),
        arguments.shaped("mean", mean, channels),
        arguments.shaped("var", var, channels),
        arguments.optional("gamma", gamma, channels, 1),
        arguments.optional("beta", beta, channels, 0),
    )
    out = arguments.destination(out, weights.dtype, weights)
    std = arguments.deviation(var, epsilon)
    gammas, stds = along(gamma, axis, weights.ndim), along(std, axis, weights.ndim)
    scratch = Scratch(work)
    for index in blocks(weights.shape):
        target = out[index]
        result = scratch.over(target)
        scale_weights(weights[index], gammas[index[axis]], stds[index[axis]], result)
        store(result, target)
    return FusedConv(out, fold_bias(bias, mean, std, gamma, beta).astype(weights.dtype))
