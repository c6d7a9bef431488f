"""Made-up values for the leaves of a change, which show what the model's own values may hide."""

import zlib
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from bnfold.analysis.dataflow import Region, Step
from bnfold.analysis.hints import Hints
from bnfold.analysis.operators import (
    AFFINE,
    CHANNELS_FIRST_LAYERS,
    LOCAL,
    POOLS,
    PRODUCTS,
    READS_SHAPE_ONLY,
)
from bnfold.inputs.generated import MAX_GENERATED_BYTES
from bnfold.model.dtypes import FLOATS, Array, working_type
from bnfold.model.proto import attribute
from bnfold.pairing.diff import Change, Diff
from bnfold.pairing.distance import is_float, peak
from bnfold.pairing.rescaled import broadcasts
from bnfold.runtime.engine import Missing
from bnfold.verification.context import Context

# Past a Clip's bounds, and as loud as pixels that nobody scaled.
LOUD = 2.0**8
# Where an epsilon starts to count.
FAINT = 2.0**-10
# An affine region has no bounds to stay near. This makes the faintest weights count for more than the bias.
LOUD_FOR_AFFINE = 2.0**30

_LARGEST_PATCH = 33
_MAX_DERIVED = 32
_FREE_SIZE = 16
_SAMPLED_VALUES = 256


@dataclass(frozen=True)
class Entry:
    """Where probes enter a change: the tensors that are made up, and the original's steps from them to its leaves."""

    free: list[str]
    steps: list[Step]
    # Every tensor that those steps and the two regions start from.
    needs: list[str]


def entry_of(diff: Diff, change: Change) -> Entry | None:
    """None if the leaves depend on each other in ways that are too long to follow.

    Two regions with different leaves may count on how those relate: one reads a tensor, and the other an equal one,
    or its Sigmoid. So the latest leaf is computed from earlier ones until both regions start from the same tensors.
    """
    original, inside = diff.original, set(change.original.steps)
    sides = [_data_leaves(diff, region) for region in (change.original, change.other)]
    derived: dict[str, Region] = {}
    for _ in range(_MAX_DERIVED):
        regions = {name: original.region([name], diff.shared) for name in sides[0] | sides[1] if name in diff.shared}
        entangled = [name for name, region in regions.items() if not inside.isdisjoint(region.steps)]
        if not regions or (sides[0] == sides[1] and not entangled):
            starts = [*change.leaves, *(name for region in derived.values() for name in region.leaves)]
            steps = sorted({step for region in derived.values() for step in region.steps}, key=lambda s: s.position)
            return Entry(sorted(sides[0] | sides[1]), steps, [name for name in starts if name not in derived])
        latest = max(entangled or regions, key=lambda name: (original.producers[name].position, name))
        derived[latest] = regions[latest]
        sides = [side - {latest} | _data_leaves(diff, regions[latest]) if latest in side else side for side in sides]
    return None


def is_affine(diff: Diff, change: Change) -> bool:
    return change.operators <= AFFINE and all(
        step.op not in PRODUCTS
        or (
            [flow.is_constant(name) for name in step.reads].count(False) == 1
            and (step.op != "Div" or flow.is_constant(step.reads[1]))
        )
        for flow, region in zip(diff.flows, (change.original, change.other), strict=True)
        for step in region.steps
    )


def patch_side(diff: Diff, change: Change, entry: Entry, real: dict[str, Any]) -> int | None:
    """The side of an image that is large enough to probe a change on, if a small one will do. It is odd."""
    steps = change.original.steps
    channels_first = {step.reads[0] for step in steps if step.proto.op_type in CHANNELS_FIRST_LAYERS | POOLS}
    channels_first.update(filter(diff.rescaling.has_channels_first, entry.needs))
    extents = {np.shape(real[name])[2:] if is_float(real[name]) else () for name in entry.free}
    if entry.steps or not change.operators <= LOCAL or not channels_first.issuperset(entry.needs):
        return None
    if len(extents) != 1 or () in extents:
        return None
    span, stride = 1, 1
    for step in steps:
        weights = diff.original.stored_behind(step.reads[1]) if "Conv" in step.op and step.reads[1:] else None
        kernel = attribute(step.proto, "kernel_shape") or (weights.dims[2:] if weights is not None else ())
        span += stride * (max(kernel, default=1) - 1) * max(attribute(step.proto, "dilations") or [1])
        stride *= max(attribute(step.proto, "strides") or [1])
    return (span + stride) | 1 if span + stride <= _LARGEST_PATCH else None


class Probes:
    """Makes the values for the tensors of one graph."""

    def __init__(self, context: Context, diff: Diff) -> None:
        self._noise, self._flow = context.noise, diff.original
        self._traits = diff.traits[0]
        self._hints = Hints(diff.original)

    def value(self, name: str, real: Any, amplitude: float, draw: int, side: int | None, any_range: bool) -> Any:
        """Noise in place of a real value, or of one that is Missing. With `side`, it is a batch of two patches."""
        if isinstance(real, Missing):
            elem_type, shape = self._guess(name)
            if elem_type not in FLOATS or prod(shape) * 8 > MAX_GENERATED_BYTES:
                return real
            real = np.broadcast_to(np.zeros((), working_type(elem_type)), shape)
        if not is_float(real) or not real.size or name in self._traits.settings:
            return real
        sample = real.flat[:: max(1, real.size // _SAMPLED_VALUES) | 1]
        # Whole numbers are a mask, a count or a class, on which a rewrite may rightly count.
        if not any_range and sample.any() and np.isfinite(sample).all() and (real == np.rint(real)).all():
            return real
        if amplitude > 1 and np.isfinite(typical := peak(sample) / 4):
            amplitude *= min(max(typical, 1), LOUD)
        shape = real.shape if side is None else (2, real.shape[1], *[side] * (real.ndim - 2))
        # The noise follows from the real values, so that equal tensors get equal probes.
        values = self._noise.take(shape, zlib.crc32(sample.tobytes(), draw)).astype(real.dtype, copy=False)
        values *= amplitude
        return values if any_range else self._within_range(name, values)

    def _within_range(self, name: str, values: Array) -> Array:
        """A rewrite behind a Relu may rely on never seeing a negative value, and likewise for other bounds."""
        low, high = self._traits.bounds(self._flow, name)
        if not broadcasts(low, values):
            low, high = low.min(), high.max()
        mirrored = np.where(low >= 0, low + np.abs(values), np.where(high <= 0, high - np.abs(values), values))
        return np.asarray(mirrored.clip(low, high), values.dtype)

    def _guess(self, name: str) -> tuple[int, tuple[int, ...]]:
        hint, (elem_type, known) = self._hints.shape(name), self._traits.type_and_shape(self._flow, name)
        known = (None,) * (hint.rank or (2 if -1 in hint.sizes else 4)) if known is None else known
        return elem_type or hint.elem_type, tuple(
            size if isinstance(size, int) else hint.size(axis, len(known)) or (_FREE_SIZE if axis else 1)
            for axis, size in enumerate(known)
        )


def _data_leaves(diff: Diff, region: Region) -> set[str]:
    """The leaves whose values a region reads, less those that follow from shapes."""
    read = {name for step in region.steps if step.op not in READS_SHAPE_ONLY for name in step.reads}
    return {name for name in region.leaves if name in read and name not in diff.traits[0].sizes}
