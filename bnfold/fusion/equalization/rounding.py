"""Shrinks each channel's scale a little, to the value at which its weights have the least int8 rounding error.

Like any other choice of scales, this leaves the float model's outputs unchanged.
"""

import numpy as np

from bnfold.fusion.equalization.matrices import forward, over_taps
from bnfold.fusion.equalization.network import UNTRACKED, ChannelNetwork, LinearStep
from bnfold.fusion.equalization.noise import WEIGHT_STEPS, ScaleLimits
from bnfold.fusion.equalization.statistics import Statistics
from bnfold.graph.dtypes import Array

_SMALLEST_SHRINK = 0.8
# The number of shrink factors to try is the budget of roundings over the layer's size, within these limits.
_ROUNDINGS = 1 << 23
_FEWEST_TRIES = 12
_MOST_TRIES = 256
# Weights per block, so that all tries on a block run in the processor's cache.
_BLOCK = 1 << 16


def rounding_costs(weights: Array, shrinks: Array, mean: Array, variance: Array) -> Array:
    """The noise that rounding adds to each output, for each shrink factor t. `weights` are in quantization steps.

    e = round(t * W) / t - W,  cost = (e @ mean)^2 + (e summed over taps)^2 @ variance / 2 + e^2 @ variance / 2

    The last two terms average two cases: the pixels under a kernel are all equal, or they are independent.
    """
    groups, height = weights.shape[:2]
    if len(shrinks) > 1:
        weights = np.moveaxis(np.tile(np.moveaxis(weights, 3, 0), (1, 1, len(shrinks), 1)), 0, 3)
    shrunk = weights * (shrinks.repeat(height)[:, None, None] if len(shrinks) > 1 else shrinks[0]).astype(np.float32)
    errors = np.rint(shrunk)
    errors -= shrunk
    total = over_taps(np.add, errors)
    squares = np.square(total)
    squares += squares if weights.shape[-1] == 1 else over_taps(np.add, np.square(errors, out=shrunk))
    costs = (forward(total, mean) ** 2 + forward(squares, variance) / 2).reshape(groups, len(shrinks), height)
    return np.asarray(costs.transpose(1, 0, 2) / shrinks[:, None, None] ** 2)


def with_best_rounding(
    network: ChannelNetwork, logs: Array, limits: ScaleLimits, statistics: Statistics, fixed: Array
) -> Array:
    """Return the log scales, each lowered a little to minimize the rounding error of its channel's weights.

    The scales in the mask `fixed` don't change. Layers are visited in topological order, and a scale that several
    layers share is chosen by the first.
    """
    logs, done = logs.copy(), fixed.copy()
    done[network.scale_of[UNTRACKED]] = True
    for layer in network.layers:
        inputs, outputs = network.scale_of[layer.inputs], network.scale_of[layer.outputs]
        done[inputs] = True
        if not done[outputs].all():
            room = np.where(done[outputs], 0, logs[outputs] - limits.low[outputs])
            logs[outputs] += _best_shrinks(layer, np.exp(logs[inputs]), np.exp(logs[outputs]), room, statistics)
            done[outputs] = True
    return logs


def _best_shrinks(layer: LinearStep, before: Array, after: Array, room: Array, statistics: Statistics) -> Array:
    """For each output channel, the change to its log scale, from `-room` to 0, with the least rounding noise."""
    groups, height = layer.matrix.shape[:2]
    # Taps outermost, so that a sum over them adds whole planes.
    weights = np.moveaxis(np.moveaxis(layer.matrix.read(), 3, 0).astype(np.float32, order="C"), 0, 3)
    weights /= before.astype(np.float32).reshape(groups, 1, -1, 1)
    weights *= after.astype(np.float32).reshape(groups, -1, 1, 1)
    maxima = np.maximum(weights.max((2, 3)), -weights.min((2, 3))).ravel()
    weights *= np.float32(WEIGHT_STEPS / maxima.max())
    # The colours of a pixel are correlated, which acts like a mean.
    mean = (np.where(layer.inputs == UNTRACKED, 1, statistics.mean[layer.inputs]) * before).astype(np.float32)
    variance = (statistics.variance[layer.inputs] * before**2).astype(np.float32)

    shrinks = np.geomspace(1, _SMALLEST_SHRINK, np.clip(_ROUNDINGS // weights.size, _FEWEST_TRIES, _MOST_TRIES))
    costs = np.empty((len(shrinks), groups, height))
    rows = max(1, _BLOCK // weights[:, 0].size)
    # A small layer takes several tries at once, as further rows.
    at_once = max(1, _BLOCK // weights.size)
    for block in (slice(start, start + rows) for start in range(0, height, rows)):
        for tries in (slice(start, start + at_once) for start in range(0, len(shrinks), at_once)):
            costs[tries, :, block] = rounding_costs(weights[:, block], shrinks[tries], mean, variance)
    allowed = -np.log(shrinks)[:, None] <= room
    # Don't shrink the channel that sets the quantization scale.
    allowed[:, maxima.argmax()] = False
    allowed[0] = True  # the first factor is 1
    best = np.where(allowed, np.nan_to_num(costs).reshape(allowed.shape), np.inf).argmin(0)
    return np.asarray(np.log(shrinks[best]))
