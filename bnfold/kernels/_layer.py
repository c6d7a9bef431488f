"""Layer and RMS normalization over the last axis, with the same options as the oneDNN library's layer normalization."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from bnfold.kernels import _arguments as arguments
from bnfold.kernels._arguments import Array, DType
from bnfold.kernels._batch import Gradients
from bnfold.kernels._blocks import Index, Scratch, blocks, store

PostOp = Callable[[Array], Array] | tuple[Callable[[Array, Array], Array], ArrayLike]

_DATA_TYPES = (*arguments.FLOAT_NAMES, "int8", "uint8", "int16", "uint16", "int32")


class Normalized(NamedTuple):
    """The output of `layer_norm`, with the mean and the variance of each row."""

    y: Array
    mean: Array
    var: Array


def layer_norm(
    x: ArrayLike,
    *,
    gamma: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    epsilon: float = 1e-5,
    rms: bool = False,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    src_scale: float | None = None,
    post_ops: Sequence[PostOp] = (),
    dst_scale: float | None = None,
    dtype: DTypeLike | None = None,
    out: Array | None = None,
) -> Normalized:
    """Normalize over the last axis.

    y = post_ops(((x - mean) / sqrt(var + epsilon) * gamma + beta) * src_scale) / dst_scale.

    The statistics have the shape of `x` without its last axis, and are computed unless given. With `rms`,
    the mean is zero and `var` is the mean square. A post-operation is an elementwise function of one
    array, or a pair such as `(np.add, other)` whose operand broadcasts against `x`. The result has the type
    `dtype`, or that of `out`, or that of `x`; an integer result is rounded half to even and saturates.
    `x` may hold integers when it comes with a `src_scale`.
    """
    x = arguments.tensor("x", x, arguments.FLOAT_NAMES if src_scale is None else _DATA_TYPES)
    rows, width = _rows_and_width(x)
    given = var is not None
    if (mean is None) == given and not (rms and given):
        raise ValueError("mean and var must be given together; with rms, var alone will do")
    scaled, shifted = gamma is not None, beta is not None
    work, (gamma, beta, mean, var) = arguments.widened(
        x,
        arguments.optional("gamma", gamma, width, 1),
        arguments.optional("beta", beta, width, 0),
        arguments.optional("mean", None if rms else mean, rows, 0),
        arguments.optional("var", var, rows, 0),
    )
    steps = _finishing_steps(src_scale, post_ops, dst_scale, x.shape, work)
    out = arguments.destination(out, _result_type(dtype, out, x), x)
    means, variances = mean[..., None], var[..., None]
    averaging = np.full(width, 1 / max(1, width[0]), work)
    source, scratch = Scratch(work), Scratch(work)
    for index in blocks(x.shape, whole_rows=True):
        target, block = out[index], source.load(x[index])
        y = scratch.over(target)
        if not rms:
            if not given:
                means[index] = _row_sums(block, averaging)
            block = np.subtract(block, means[index], out=y)
            if not given:
                # A second pass corrects the mean. The first sum's rounding error grows with the mean, and this one's
                # only with the deviation.
                residue = _row_sums(block, averaging)
                means[index] += residue
                block -= residue
        if not given:
            variances[index] = _row_sums(block, block) / width[0]
        np.multiply(block, 1 / arguments.deviation(variances[index], epsilon), out=y)
        if scaled:
            y *= gamma
        if shifted:
            y += beta
        for step in steps:
            store(step(y, index), y)
        store(_saturated(y, out.dtype) if out.dtype.kind in "iu" else y, target)
    return Normalized(out, mean, var)


def layer_norm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    *,
    mean: ArrayLike | None,
    var: ArrayLike,
    gamma: ArrayLike | None = None,
    epsilon: float = 1e-5,
    rms: bool = False,
    constant_statistics: bool = False,
    out: Array | None = None,
) -> Gradients:
    """Gradients of `layer_norm`. Use `constant_statistics` when the forward pass was given its statistics."""
    x = arguments.tensor("x", x)
    dy = arguments.shaped("dy", arguments.tensor("dy", dy, (x.dtype.name,)), x.shape)
    rows, width = _rows_and_width(x)
    if mean is None and not rms:
        raise ValueError("mean may be None only with rms")
    work, (mean, var, gamma) = arguments.widened(
        x,
        arguments.optional("mean", None if rms else mean, rows, 0),
        arguments.shaped("var", var, rows),
        arguments.optional("gamma", gamma, width, 1),
    )
    out = arguments.destination(out, x.dtype, x, dy)
    means, variances = mean[..., None], var[..., None]
    averaging = np.full(width, 1 / max(1, width[0]), work)
    dgamma, dbeta = np.zeros(width), np.zeros(width)
    source, first, second = Scratch(work), Scratch(work), Scratch(work)
    for index in blocks(x.shape, whole_rows=True):
        target, gradient = out[index], source.load(dy[index])
        inverse_std = 1 / arguments.deviation(variances[index], epsilon)
        centred = np.subtract(x[index], means[index], out=first.like(target))
        products = np.multiply(gradient, centred, out=second.like(target))
        dgamma += inverse_std.reshape(-1) @ products.reshape(-1, *width)
        dbeta += np.ones(inverse_std.size, work) @ gradient.reshape(-1, *width)
        slope = _row_sums(products, gamma) / width[0] * inverse_std * inverse_std
        dx = np.multiply(gradient, gamma, out=second.over(target))
        if not constant_statistics:
            if not rms:
                dx -= _row_sums(dx, averaging)
            centred *= slope
            dx -= centred
        dx *= inverse_std
        store(dx, target)
    return Gradients(out, dgamma.astype(work), dbeta.astype(work))


def _rows_and_width(x: Array) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if x.ndim == 0:
        raise ValueError("x must have at least one axis")
    return x.shape[:-1], x.shape[-1:]


def _row_sums(block: Array, factor: Array) -> Array:
    return np.asarray(np.vecdot(block, factor))[..., None]


def _result_type(dtype: DTypeLike | None, out: Array | None, x: Array) -> DType:
    """Returns the result's type: `dtype`, or else that of `out`, or else that of `x`."""
    name = "out" if dtype is None else "dtype"
    try:
        result: DType = np.dtype(getattr(out, "dtype", x.dtype) if dtype is None else dtype)
    except TypeError:
        raise ValueError(f"dtype is not a NumPy type: {dtype!r}") from None
    return arguments.tensor(name, np.empty(0, result), _DATA_TYPES).dtype


def _finishing_steps(
    src_scale: float | None, post_ops: Sequence[PostOp], dst_scale: float | None, shape: tuple[int, ...], work: DType
) -> list[Callable[[Array, Index], Array]]:
    """Returns the steps that follow the normalization, as functions of a block and its index."""
    for name, scale in (("src_scale", src_scale), ("dst_scale", dst_scale)):
        if scale is not None and (np.ndim(scale) or not np.isfinite(scale)):
            raise ValueError(f"{name} must be one finite number, not {scale!r}")
    if dst_scale == 0:
        raise ValueError("dst_scale must not be zero")

    def bound(operation: PostOp) -> Callable[[Array, Index], Array]:
        if callable(operation):
            return lambda y, _: operation(y)
        try:
            function, operand = operation
            operands = np.broadcast_to(operand, shape)
        except (TypeError, ValueError):
            raise ValueError(f"post_ops takes functions, and (function, array that broadcasts to {shape})") from None
        return lambda y, index: function(y, operands[index].astype(work, copy=False))

    before: list[PostOp] = [] if src_scale is None else [(np.multiply, work.type(src_scale))]
    after: list[PostOp] = [] if dst_scale is None else [(np.divide, work.type(dst_scale))]
    return [bound(operation) for operation in (*before, *post_ops, *after)]


def _saturated(y: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    # float32 can't hold the largest int32, so the clamp is done in float64.
    rounded: Array = np.rint(np.nan_to_num(y), dtype=np.float64)
    return rounded.clip(limits.min, limits.max, out=rounded)
