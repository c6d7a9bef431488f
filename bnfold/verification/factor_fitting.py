"""Fits the per-channel factors of an equalized tensor, by running both models on the same synthetic values."""

from collections.abc import Callable, Sequence, Set
from operator import itemgetter

import numpy as np

from bnfold.graph.dtypes import FLOAT, FLOAT16, SIXTEEN_BIT, Array, is_float
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import is_finite, same_form
from bnfold.measuring.pairing.factors import Factors
from bnfold.measuring.pairing.region_runner import RegionRunner
from bnfold.runtime.engine import Values
from bnfold.verification.context import Context
from bnfold.verification.error_bounds import FLOAT16_STEP, RELATIVE, ROUNDING
from bnfold.verification.probes.boundary_inputs import is_affine
from bnfold.verification.probes.inactive_units import may_hide_units, with_a_slope
from bnfold.verification.probes.synthetic_inputs import LARGE_FOR_AFFINE

# The number of values that each channel needs. After a Relu most may be zero, and a few may all be near zero by chance.
_VALUES = 64
_VALUES_IF_AFFINE = 16
# Factors that differ by no more than one rounding error count as equal.
_ALIKE = ROUNDING[FLOAT]
# If the factors along an axis fit this well, it is the channel axis, and no other is tried.
_FITS = 2 * RELATIVE[FLOAT]
# A channel is weak, or dead, if its largest value is below this share of the input's amplitude. A weak channel stays
# far below a bias of 1 even at LARGE_FOR_AFFINE, so its factor is imprecise. A dead channel's factor is unknown.
_WEAK = 1 / (32 * LARGE_FOR_AFFINE)
_DEAD = _WEAK**2
# Each damping is well below its threshold, so that the channels downstream are classed as weak or dead too. In a sum of
# both kinds, the weak channel dominates.
_DAMPING_IF_WEAK = 2.0**-50
_DAMPING_IF_DEAD = 2.0**-90
# In float16, a result this small may come from 4,096 weights that are each only two subnormal steps from zero.
_WEAK_IN_FLOAT16 = 128 * FLOAT16_STEP


def fit(context: Context, diff: Diff, change: Change, test_values: Callable[[float, int], Values]) -> Factors | None:
    """Find the factor by which the second model scales each channel of a tensor. None if no values are usable.

    `test_values(amplitude, draw)` gives the values of the leaves. Large inputs make the bias negligible, so the factors
    come from the weights alone. A wrongly scaled bias then fails the check of this layer, and not of a later one.
    """
    edit = with_a_slope if may_hide_units(change) else None
    runners = [RegionRunner(diff, side, [change], edit) for side in (0, 1)]
    affine = is_affine(diff, change)
    narrow = _narrow_constants(diff, change)
    # A region that may multiply two inputs gets no large values, since their product would hide a damped channel.
    amplitudes = (LARGE_FOR_AFFINE, 1.0) if affine or change.layers else (1.0,)
    pairs: list[list[Array]] = []
    count = 0
    for draw in range(_VALUES):
        for amplitude in amplitudes:
            values = test_values(amplitude, draw)
            pair = [context.run(runner, values, synthetic=True)[change.tensor] for runner in runners]
            if not (is_float(pair[0]) and pair[0].size and same_form(*pair)):
                return None
            pairs.append([result.astype(np.float64) / amplitude for result in pair])
            # One amplitude is enough, except in 16 bits: there a channel's weights may have rounded to zero, so that
            # only its bias shows the factor.
            if affine and not narrow and all(map(is_finite, pair)):
                break
        shape = pair[0].shape
        axes = _likeliest_axes(change, shape)
        count += pair[0].size // max([1, *(shape[axis] for axis in axes[:2])])
        if count >= (_VALUES_IF_AFFINE if affine else _VALUES):
            break
    if any(first.shape != shape for first, _ in pairs):
        return None
    expected, actual = (np.stack(side) for side in zip(*pairs, strict=True))
    return best_factors(expected, actual, axes, narrow)


def best_factors(expected: Array, actual: Array, axes: Sequence[int], narrow: Set[int]) -> Factors:
    """Fit a factor to each channel by least squares, along whichever of the `axes` fits best.

    The factor is sum(actual * expected) / sum(expected^2). The first axis of both arrays counts the draws. `narrow`
    holds the 16-bit types among the constants. If there are any, each factor is rounded to the nearest power of two,
    since 16-bit weights are equalized by powers of two and their rounding makes the fit inexact.
    """
    usable = np.isfinite(expected) & np.isfinite(actual) & (expected != 0)
    expected, actual = np.where(usable, expected, 0), np.where(usable, actual, 0)
    fits = []
    for axis in axes or [-1]:
        others = tuple(other for other in range(expected.ndim) if other != axis + 1 or axis < 0)
        maxima = np.abs(expected).max(others, keepdims=True)
        weights = expected / maxima  # so that no product overflows
        factors = (actual * weights).sum(others, keepdims=True) / (expected * weights).sum(others, keepdims=True)
        factors = np.where((factors > 0) & np.isfinite(factors), factors, 1)
        factors = 2 ** np.rint(np.log2(factors)) if narrow else factors
        misfit = np.minimum(np.abs(actual / (factors * expected) - 1), 1).sum(where=usable) / max(1, usable.sum())
        fits.append((misfit, Factors(factors[0], _damping(expected, actual, others, FLOAT16 in narrow)[0])))
        if misfit < _FITS:
            break
    _, best = min(fits, key=itemgetter(0))
    # Equal factors don't identify the channel axis, and another axis may change size, so store one scalar.
    if best.damping.min() == 1 and np.ptp(best.values) <= _ALIKE * best.values.max():
        return Factors(np.asarray(best.values.mean()), np.ones(()))
    return Factors(*map(np.asarray, best))


def _damping(expected: Array, actual: Array, others: tuple[int, ...], in_float16: bool) -> Array:
    """A multiplier for each channel's test values, which keeps an unreliable factor from affecting later layers.

    It is 1 if the factor is well determined, and tiny if the channel is weak (very small) or dead (practically zero). A
    channel that doesn't respond to its input counts as weak. It holds only a bias, which may be no more than the
    rounding error left by a cancellation.
    """
    maxima = np.abs(expected).max(others, keepdims=True)
    is_weak = (maxima < _WEAK) | (np.ptp(expected, others, keepdims=True) <= _ALIKE * maxima)
    if in_float16:
        is_weak |= np.abs(actual).max(others, keepdims=True) < _WEAK_IN_FLOAT16
    return np.where(maxima < _DEAD, _DAMPING_IF_DEAD, np.where(is_weak, _DAMPING_IF_WEAK, 1))


def _likeliest_axes(change: Change, shape: tuple[int, ...]) -> list[int]:
    """The axes that may hold the channels, with the most likely first."""
    order = [change.channel_axis, -1, *range(len(shape))] if shape else []
    return [axis for axis in dict.fromkeys(axis % len(shape) for axis in order) if shape[axis] > 1]


def _narrow_constants(diff: Diff, change: Change) -> set[int]:
    """The 16-bit types among the constants of the second model's region."""
    stored = (diff.other.stored.get(name) for step in change.other.steps for name in step.reads)
    return {tensor.data_type for tensor in stored if tensor is not None} & SIXTEEN_BIT
