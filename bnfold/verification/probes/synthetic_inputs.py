"""Makes random values for the leaves of a change, to expose faults that the model's real values may hide."""

import zlib
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from bnfold.data.input_shapes import MAX_GENERATED_BYTES
from bnfold.graph.analysis.consumers import Consumers
from bnfold.graph.analysis.ranges import Bounds
from bnfold.graph.dtypes import FLOATS, Array, broadcasts, is_float, working_type
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.distance import abs_max
from bnfold.measuring.pairing.factors import Factors
from bnfold.runtime.engine import Missing, Values
from bnfold.verification.context import Context
from bnfold.verification.probes.boundary_inputs import Patch, boundary_of, is_affine

# An amplitude that exceeds a Clip's usual bounds, and is as large as unscaled pixel values.
LARGE = 2.0**8
# An amplitude that is small enough for a normalization's epsilon to matter.
SMALL = 2.0**-10
# An affine region can take any amplitude. At this one, a weight of 1e-9 times the bias contributes as much as the bias.
LARGE_FOR_AFFINE = 2.0**30

# The size for an axis about which nothing is known. It survives four strides of 2.
_FREE_SIZE = 2**4
# How many of a real tensor's values are sampled, to estimate its typical magnitude.
_SAMPLED_VALUES = 256
# The largest of that many normal values is below this many standard deviations.
_PEAK_OVER_TYPICAL = 4


class SyntheticInputs:
    """Makes synthetic values for the changes between two graphs, within the ranges that the tensors can hold."""

    def __init__(self, context: Context, diff: Diff) -> None:
        self._context = context
        self._diff = diff
        self._flow = diff.original
        self._facts = diff.facts[0]
        self._consumers = Consumers(diff.original)
        self.boundary_of = cache(lambda change: boundary_of(diff, change))

    def values(
        self,
        changes: Sequence[Change],
        real: Values,
        patch: Patch | None,
        amplitude: float,
        draw: int,
        for_a_fit: bool = False,
        given: Values | None = None,
    ) -> Values:
        """Make values for all the leaves of a group of similar changes.

        The same `draw` gives the same values. `given` holds values to use in place of random ones. `for_a_fit` says
        that the values are for fitting factors, so they may lie outside the tensors' ranges.
        """
        context = self._context
        affine = is_affine(self._diff, changes[0])
        boundaries = [boundary for change in changes if (boundary := self.boundary_of(change))]
        values = {name: real[name] for boundary in boundaries for name in boundary.needs}
        for name in dict.fromkeys(name for boundary in boundaries for name in boundary.free):
            values[name] = self._value(name, real[name], amplitude, draw, patch, any_range=affine or for_a_fit)
            if given and name in given:
                values[name] = given[name]
            if self._diff.pairing.rescaled and is_float(values[name]):
                values[name] = self._for_equalized(name, values[name], not affine, for_a_fit)
        derived = [name for name in changes[0].leaves if name not in boundaries[0].needs]
        return values | context.engine.evaluate(
            self._flow, boundaries[0].steps, derived, values, context.precision, True
        )

    def is_fixed(self, name: str) -> bool:
        """Whether a leaf must keep its real values."""
        return name in self._facts.exact_tensors or name in self._facts.masks

    def bounds(self, side: int, name: str) -> Bounds:
        """The range of values that a tensor can hold. Indices into a table of the original must also fit that table."""
        low, high = self._diff.facts[side].tight_bounds(self._diff.flows[side], name)
        rows = self._consumers.index_limit(name) if side == 0 else None
        return Bounds(np.maximum(low, -rows), np.minimum(high, rows - 1)) if rows else Bounds(low, high)

    def possible(self, side: int, name: str, values: Array) -> Array:
        """Keep only the values that a tensor could hold. Rows of features (2-D) are clipped to its range instead."""
        if values.dtype == object:
            return values
        facts = self._diff.facts[side]
        low, high = self.bounds(side, name)
        if values.ndim > 1:
            return np.asarray(values.clip(low, high), values.dtype) if broadcasts(low, values) else values
        is_possible = (values >= low.min()) & (values <= high.max())
        if is_float(values) and name in facts.whole_numbers:
            is_possible &= values % 1 == 0
        elif is_float(values) and facts.may_hold_nan(self._diff.flows[side], name):
            is_possible |= np.isnan(values)
        return np.asarray(values[is_possible])

    def _for_equalized(self, name: str, test_values: Array, bounded: bool, for_a_fit: bool) -> Array:
        """Adapt a tensor's test values to an equalized model.

        If `bounded`, they are kept within the range that the second model can produce, since rescaling across a Relu6
        is valid only in that range. Channels whose fitted factor is unreliable are set to zero or, if `for_a_fit`,
        scaled far down.
        """
        factors, damping = self._context.factors.get(name, Factors(np.ones(()), np.ones(())))
        if not broadcasts(factors, test_values):
            return test_values
        values = test_values
        if bounded:
            low, high = self._diff.facts[1].bounds(self._diff.other, name)
            values = _within(values, low / factors, high / factors) if broadcasts(low, test_values) else values
        if (damping < 1).any():
            values = values * (damping if for_a_fit else damping == 1)
        return np.asarray(values, test_values.dtype)

    def _value(self, name: str, real: Any, amplitude: float, draw: int, patch: Patch | None, any_range: bool) -> Any:
        """Make random values to replace a real or Missing tensor. With `patch`, they are a batch of small images."""
        if isinstance(real, Missing):
            elem_type, shape = self._guess_type_and_shape(name)
            if elem_type not in FLOATS or prod(shape) * np.float64().itemsize > MAX_GENERATED_BYTES:
                return real
            real = np.broadcast_to(np.zeros((), working_type(elem_type)), shape)
        if not is_float(real) or not real.size or name in self._facts.exact_tensors:
            return real
        sample = real.flat[:: max(1, real.size // _SAMPLED_VALUES) | 1]
        # A float tensor of whole numbers keeps its real values. It is a mask, a count or a class index, and a rewrite
        # may rely on that.
        may_be_whole = not any_range and (sample.any() or name in self._facts.masks) and np.isfinite(sample).all()
        if may_be_whole and (real == np.rint(real)).all():
            return real
        if amplitude > 1 and np.isfinite(typical := abs_max(sample) / _PEAK_OVER_TYPICAL):
            amplitude *= min(max(typical, 1), LARGE)
        images = 2 if amplitude else 1  # a second image of zeros would repeat the first
        shape = real.shape if patch is None else (images, real.shape[1], *[patch.side_for(real)] * (real.ndim - 2))
        # The real values seed the random ones, so that equal tensors get equal replacements.
        values = self._context.normal.take(shape, zlib.crc32(sample.tobytes(), draw)).astype(real.dtype, copy=False)
        values *= amplitude
        return values if any_range else _within(values, *self._facts.bounds(self._flow, name))

    def _guess_type_and_shape(self, name: str) -> tuple[int, tuple[int, ...]]:
        """Guess the type and shape of a tensor that the original could not compute, from what is known about it."""
        expected = self._consumers.shape(name)
        elem_type, known = self._facts.type_and_shape(self._flow, name)
        if known is None:
            rank = expected.rank or (2 if -1 in expected.sizes else 4)
            known = (None,) * rank
        return elem_type or expected.elem_type, tuple(
            size if isinstance(size, int) else expected.size(axis, len(known)) or (_FREE_SIZE if axis else 1)
            for axis, size in enumerate(known)
        )


def _within(values: Array, low: Array, high: Array) -> Array:
    """Move values into the range from `low` to `high`.

    If the range lies on one side of zero, each value's magnitude becomes its distance from the end nearer to zero. All
    values are then clipped. A correct model may rely on the range, such as on no negative values after a Relu.
    """
    if not broadcasts(low, values):
        low, high = low.min(), high.max()
    mirrored = np.where(high <= 0, high - np.abs(values), values) if (high <= 0).any() else values
    if (low >= 0).all():
        mirrored = low + np.abs(values)
    elif (low >= 0).any():
        mirrored = np.where(low >= 0, low + np.abs(values), mirrored)
    return np.asarray(mirrored.clip(low, high), values.dtype)
