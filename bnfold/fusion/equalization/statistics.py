"""Predicts the distribution of each channel without data.

A channel is represented by a few sample values: evenly spaced quantiles, and a minimum and a maximum. A layer's output
is taken to be normally distributed, and an elementwise step applies its function to the sample values.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bnfold.fusion.equalization.matrices import forward, over_taps
from bnfold.fusion.equalization.network import UNTRACKED, ChannelNetwork, LinearStep
from bnfold.fusion.rewriting.chain_values import batch_norm_transform, epsilon_of
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rules.targets import OUTPUT_SIDE
from bnfold.graph.analysis.operators import BATCH_NORM
from bnfold.graph.analysis.ranges import clip_bounds
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node

Curve = Callable[[Array], Array]

# The mean of a whole image still varies from one image to the next, by about this share of a pixel's deviation.
_POOLED_DEVIATION = 0.5

_POINTS = 32
_QUANTILES = np.array([NormalDist().inv_cdf((point + 0.5) / _POINTS) for point in range(_POINTS)])
# Real activations have long tails. We assume that a channel reaches 6 standard deviations on each side, with a
# probability of 0.001.
_EXTREME, _SHARE_OF_AN_EXTREME = 6, 1e-3
SHARES = np.r_[np.full(_POINTS, (1 - 2 * _SHARE_OF_AN_EXTREME) / _POINTS), [_SHARE_OF_AN_EXTREME] * 2]
# Without normalizations, an error of the prediction grows from layer to layer. Squares must stay finite in float32.
_LARGEST = 1e15
# The correlation of neighbouring pixels.
_ALIKE = 0.5


def curve_of(view: View, node: Node) -> Curve | None:
    """The function that an activation or a global mean applies to a channel's values, or None if it is unknown."""
    match node.op:
        case "Relu":
            return lambda x: np.maximum(x, 0)
        case "LeakyRelu" | "PRelu":
            is_stored = view.is_constant(node, 1)
            slope = float(view.parameter(node, 1).wide().mean()) if is_stored else node.attribute("alpha", 0.01)
            return lambda x: np.where(x > 0, x, slope * x)
        case "Clip" if bounds := clip_bounds(view.constants, node):
            return lambda x: x.clip(bounds[0], bounds[1])
        case "HardSigmoid":
            return lambda x: np.clip(node.attribute("alpha", 0.2) * x + node.attribute("beta", 0.5), 0, 1)
        case "HardSwish":
            return lambda x: x * np.clip(x / 6 + 0.5, 0, 1)
        case "Sigmoid":
            return lambda x: (1 + np.tanh(x / 2)) / 2
        case "Tanh":
            return np.tanh
        case "GlobalAveragePool" | "ReduceMean":
            return lambda x: _POOLED_DEVIATION * x + (1 - _POOLED_DEVIATION) * x.mean(1, keepdims=True)
    return None


class Normal(NamedTuple):
    """A normal distribution for each channel."""

    mean: Array
    deviation: Array


class Statistics(NamedTuple):
    """The predicted distribution of each channel: sample values, and their mean and variance."""

    # One row for each channel; SHARES gives the weight of each column.
    values: Array
    mean: Array
    variance: Array


def recorded_by_normalizations(view: View) -> dict[str, Normal]:
    """The distribution of the tensors around each BatchNormalization, from its parameters. Call it before folding.

    before a normalization:  mean, sqrt(var)
    after it:                beta, |gamma| * sqrt(var / (var + epsilon))
    """
    graph, recorded = view.index.root, {}
    for node in (node for node in graph.nodes if node.op == BATCH_NORM):
        with suppress(CannotFold):
            mean, std, gamma, beta = batch_norm_transform(view, node).terms.astype(np.float64)
            deviation = np.sqrt(np.maximum(std**2 - epsilon_of(node), 0))
            recorded[node.output] = Normal(beta, np.abs(gamma) * deviation / std)
            if (producer := graph.producers.get(node.input(0))) and producer.op in OUTPUT_SIDE:
                recorded.setdefault(node.input(0), Normal(mean, deviation))
    return recorded


def through_layer(layer: LinearStep, mean: Array, variance: Array) -> Normal:
    """Predict a layer's output, assuming independent channels and a correlation r between the pixels under a kernel.

    mean = bias + sum(W) @ mean,  variance = (r * sum(W)^2 + (1 - r) * sum(W^2)) @ variance,  summed over the taps
    """
    weights = layer.matrix.read()
    density = layer.matrix.density
    sums, squares = density * over_taps(np.add, weights), density * over_taps(np.add, np.square(weights))
    means, variances = forward(sums, mean), forward(_ALIKE * np.square(sums) + (1 - _ALIKE) * squares, variance)
    return Normal(layer.bias + means, np.sqrt(variances))


def predict(network: ChannelNetwork, recorded: Mapping[str, Normal]) -> Statistics:
    """Predict every channel's distribution, using the recorded statistics wherever there are any."""
    known = np.full((2, network.count), np.nan)
    for name, normal in recorded.items():
        if name in network.tensors and network.tensors[name].shape == normal.mean.shape:
            known[:, network.tensors[name]] = normal
    found = Statistics(np.zeros((network.count, len(SHARES)), np.float32), *np.zeros((2, network.count)))
    # Shuffle each layer's values, so that two tensors in a sum are independent.
    rng = np.random.default_rng(0)

    def drawn(normal: Normal) -> Array:
        points = np.r_[rng.permutation(_QUANTILES), -_EXTREME, _EXTREME]
        return np.asarray(normal.mean[:, None] + normal.deviation[:, None] * points)

    def store(channels: Array, values: Array) -> None:
        values = found.values[channels] = np.nan_to_num(values).clip(-_LARGEST, _LARGEST)
        mean = found.mean[channels] = values @ SHARES
        found.variance[channels] = np.square(values - mean[:, None]) @ SHARES

    store(np.array([UNTRACKED]), drawn(Normal(np.zeros(1), np.ones(1))))
    for step in network.steps:
        if not np.isnan(from_training := known[:, step.outputs]).any():
            values = drawn(Normal(*from_training))
        elif isinstance(step, LinearStep):
            values = drawn(through_layer(step, found.mean[step.inputs], found.variance[step.inputs]))
        else:
            values = step.function(*(found.values[operand].astype(np.float64) for operand in step.operands))
        store(step.outputs, values)
    return found
