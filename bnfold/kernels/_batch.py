"""Batch normalization: inference, training and gradients."""

from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bnfold.kernels import _arguments as arguments
from bnfold.kernels._arguments import Array, DType
from bnfold.kernels._blocks import Scratch, along, blocks, store

# Below this many values in a row, a dot product per row costs more in calls than it saves.
_SHORT_ROW = 32


class Trained(NamedTuple):
    """The output of `batch_norm_train`, the batch's statistics, and the updated running statistics."""

    y: Array
    mean: Array
    var: Array
    running_mean: Array
    running_var: Array


class Gradients(NamedTuple):
    """The gradients with respect to a normalization's input, scale and shift."""

    dx: Array
    dgamma: Array
    dbeta: Array


def batch_norm(
    x: ArrayLike,
    *,
    mean: ArrayLike,
    var: ArrayLike,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    clip: tuple[float | None, float | None] | None = None,
    out: Array | None = None,
) -> Array:
    """Normalize with given statistics, then clamp to `clip`: (0, None) is Relu, (0, 6) a bounded Relu."""
    x = arguments.tensor("x", x)
    axis = arguments.channel_axis(axis, "x", x)
    channels = (x.shape[axis],)
    work, (mean, var, gamma, beta) = arguments.widened(
        x,
        arguments.shaped("mean", mean, channels),
        arguments.shaped("var", var, channels),
        arguments.optional("gamma", gamma, channels, 1),
        arguments.optional("beta", beta, channels, 0),
    )
    bounds = _bounds(clip, work)
    out = arguments.destination(out, x.dtype, x)
    # The mean is subtracted first. Folded into the shift, a large mean would lose precision by cancellation.
    means, scales, betas = (along(v, axis, x.ndim) for v in (mean, gamma / arguments.deviation(var, epsilon), beta))
    scratch = Scratch(work)
    for index in blocks(x.shape):
        target, channel = out[index], index[axis]
        y = np.subtract(x[index], means[channel], out=scratch.over(target))
        y *= scales[channel]
        y += betas[channel]
        if bounds is not None:
            y.clip(bounds[0], bounds[1], out=y)
        store(y, target)
    return out


def batch_norm_train(
    x: ArrayLike,
    *,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    momentum: float = 0.9,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    out: Array | None = None,
) -> Trained:
    """Normalize with the batch's own mean and biased variance, and return updated running statistics."""
    x = arguments.tensor("x", x)
    axis = arguments.channel_axis(axis, "x", x)
    if x.size == 0:
        raise ValueError(f"x is empty (shape {x.shape}), so it has no statistics")
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum must lie between 0 and 1, not {momentum}")
    channels = (x.shape[axis],)
    work, (running_mean, running_var, gamma, beta) = arguments.widened(
        x,
        arguments.shaped("running_mean", running_mean, channels),
        arguments.shaped("running_var", running_var, channels),
        arguments.optional("gamma", gamma, channels, 1),
        arguments.optional("beta", beta, channels, 0),
    )
    mean, var = _statistics(x, axis, work)
    y = batch_norm(x, mean=mean, var=var, gamma=gamma, beta=beta, epsilon=epsilon, axis=axis, out=out)
    old, new = work.type(momentum), work.type(1 - momentum)
    return Trained(y, mean, var, old * running_mean + new * mean, old * running_var + new * var)


def batch_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    *,
    mean: ArrayLike,
    var: ArrayLike,
    gamma: ArrayLike | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    out: Array | None = None,
) -> Gradients:
    """Gradients of `batch_norm_train`. `mean` and `var` are the batch statistics that it returned.

    The gradient for `x` includes the effect of `x` on those statistics.
    """
    x = arguments.tensor("x", x)
    dy = arguments.shaped("dy", arguments.tensor("dy", dy, (x.dtype.name,)), x.shape)
    axis = arguments.channel_axis(axis, "x", x)
    channels = (x.shape[axis],)
    work, (mean, var, gamma) = arguments.widened(
        x,
        arguments.shaped("mean", mean, channels),
        arguments.shaped("var", var, channels),
        arguments.optional("gamma", gamma, channels, 1),
    )
    out = arguments.destination(out, x.dtype, x, dy)
    std = arguments.deviation(var, epsilon)
    means = along(mean, axis, x.ndim)
    first, second = Scratch(work), Scratch(work)

    dbeta, dgamma = np.zeros(channels), np.zeros(channels)
    for index in blocks(x.shape):
        channel, gradient = index[axis], first.load(dy[index])
        centred = np.subtract(x[index], means[channel], out=second.like(gradient))
        dbeta[channel] += _channel_sums(gradient, None, axis)
        dgamma[channel] += _channel_sums(gradient, centred, axis)
    dgamma /= std

    count = max(1, x.size // max(1, channels[0]))
    slopes, offsets, scales = (
        along(v.astype(work), axis, x.ndim) for v in (dgamma / std / count, dbeta / count, gamma / std)
    )
    for index in blocks(x.shape):
        target, channel = out[index], index[axis]
        through_statistics = np.subtract(x[index], means[channel], out=second.like(target))
        through_statistics *= slopes[channel]
        through_statistics += offsets[channel]
        dx = np.subtract(dy[index], through_statistics, out=first.over(target))
        dx *= scales[channel]
        store(dx, target)
    return Gradients(out, dgamma.astype(work), dbeta.astype(work))


def _bounds(clip: tuple[float | None, float | None] | None, work: DType) -> Array | None:
    if clip is None:
        return None
    try:
        lower, upper = clip
        bounds = np.array([-np.inf if lower is None else lower, np.inf if upper is None else upper], work)
    except (TypeError, ValueError):
        raise ValueError(f"clip must be a pair (lower, upper) of numbers or None, not {clip!r}") from None
    if not bounds[0] <= bounds[1]:
        raise ValueError(f"clip has a lower bound, {lower}, that is not at or below its upper bound, {upper}")
    return bounds


def _statistics(x: Array, axis: int, work: DType) -> tuple[Array, Array]:
    """Returns each channel's mean and variance, in one pass.

    Each block is centred on the mean so far, and merged into the totals by Chan's parallel formula.
    """
    count, mean, squares = np.zeros((3, x.shape[axis]))
    scratch = Scratch(work)
    for index in blocks(x.shape):
        channel, block = index[axis], scratch.load(x[index])
        size = block.size // block.shape[axis]
        # Centring on the mean so far is precise enough: a block far from it adds that distance to the variance, which
        # then dwarfs the rounding error.
        pivot = (mean[channel] if count[channel][0] else _channel_sums(block, None, axis) / size).astype(work)
        centred = np.subtract(block, along(pivot, axis, x.ndim), out=scratch.like(block))
        residue = _channel_sums(centred, None, axis) / size
        step = pivot + residue - mean[channel]
        share = size / (count[channel] + size)
        squares[channel] += _channel_sums(centred, centred, axis) - size * residue**2 + step**2 * count[channel] * share
        mean[channel] += step * share
        count[channel] += size
    return mean.astype(work), np.maximum(squares / count, 0).astype(work)


def _channel_sums(block: Array, factor: Array | None, axis: int) -> Array:
    """Per channel, the sum of `block * factor`, in float64."""
    channels, row = block.shape[axis], prod(block.shape[axis + 1 :])
    rows = block.reshape(-1, channels, row)
    partial: Array
    if row >= _SHORT_ROW:
        partial = np.vecdot(rows, np.ones(row, rows.dtype) if factor is None else factor.reshape(rows.shape))
        return np.asarray(partial.sum(axis=0, dtype=np.float64))
    products = rows if factor is None else rows * factor.reshape(rows.shape)
    partial = np.ones(len(rows), rows.dtype) @ products.reshape(len(rows), -1)
    return np.asarray(partial.reshape(channels, row).sum(axis=1, dtype=np.float64))
