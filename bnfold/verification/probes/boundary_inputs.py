"""Chooses where synthetic values enter a change's regions, and what kind and size they should be."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from bnfold.graph.analysis.dataflow import Dataflow, Region, Step
from bnfold.graph.analysis.operators import (
    AFFINE,
    CHANNELS_FIRST_LAYERS,
    LOCAL,
    POOLS,
    PRODUCTS,
    READS_SHAPE_ONLY,
    REARRANGING,
)
from bnfold.graph.dtypes import Array, is_float
from bnfold.graph.proto import attribute
from bnfold.measuring.pairing.change import Change
from bnfold.measuring.pairing.diff import Diff
from bnfold.measuring.pairing.factors import Factors

# The side of the largest patch, which fits a 31 x 31 kernel, the largest in common use. A larger patch would save no
# time over the real size.
_LARGEST_PATCH = 33
# The most leaves to compute from earlier tensors, which limits the time. A change that needs more is tested on its real
# values alone.
_MAX_DERIVED = 32
_ORDERING = {"ArgMax", "ArgMin", "Hardmax", "TopK"}
_SATURATING = {"Erf", "Exp", "LogSoftmax", "Sigmoid", "Softmax", "Softplus", "Tanh"}


@dataclass(frozen=True)
class Boundary:
    """The tensors at which synthetic values enter a change.

    The `free` tensors get random values. `steps` are the original's steps that compute the remaining leaves from them.
    """

    free: list[str]
    steps: list[Step]
    # Every tensor that `steps` and the two regions take as input.
    needs: list[str]


class Patch(NamedTuple):
    """The size of the small synthetic images that replace a change's leaves."""

    side: int
    # If the leaves have several resolutions, this is the real width of the widest. The others shrink in proportion.
    real_width: int = 0

    def side_for(self, real: Array) -> int:
        """The width and height of the patch that replaces this real image."""
        return int(self.side * real.shape[-1] // self.real_width) if self.real_width else self.side


def boundary_of(diff: Diff, change: Change) -> Boundary | None:
    """Find the tensors that can get independent random values. None if they lie too many steps before the leaves.

    Two regions with different leaves may rely on how those are related, as when one reads a tensor and the other reads
    its Sigmoid. So the search steps back through the original, from the leaf that is computed last to its inputs, until
    both regions start from the same tensors.
    """
    original = diff.original
    inside = set(change.original.steps)
    sides = [_data_leaves(diff, region) for region in change.regions]
    derived: dict[str, Region] = {}
    for _ in range(_MAX_DERIVED):
        regions = {name: original.region([name], diff.shared) for name in sides[0] | sides[1] if name in diff.shared}
        # These leaves are computed by steps that the original's region also contains.
        entangled = [name for name, region in regions.items() if not inside.isdisjoint(region.steps)]
        if not regions or (sides[0] == sides[1] and not entangled):
            starts = [*change.leaves, *(name for region in derived.values() for name in region.leaves)]
            steps = sorted({step for region in derived.values() for step in region.steps}, key=attrgetter("position"))
            return Boundary(sorted(sides[0] | sides[1]), steps, [name for name in starts if name not in derived])
        latest = max(entangled or regions, key=lambda name: (original.producers[name].position, name))
        derived[latest] = regions[latest]
        sides = [side - {latest} | _data_leaves(diff, regions[latest]) if latest in side else side for side in sides]
    return None


def is_affine(diff: Diff, change: Change) -> bool:
    """Whether both regions are affine functions of their leaves.

    A region may also end in a node such as Shape, which ignores its input's values.
    """
    for flow, region in zip(diff.flows, change.regions, strict=True):
        for step, is_constant in _steps_on_data(flow, region):
            if step.op in READS_SHAPE_ONLY and step is region.steps[-1]:
                continue
            if step.proto.op_type not in AFFINE or (step.op in PRODUCTS and not _is_scaling(step, is_constant)):
                return False
    return True


def may_tie(change: Change) -> bool:
    """Whether extreme inputs could cause ties: the change ranks values, and has a saturating function like Sigmoid."""
    return not change.operators.isdisjoint(_ORDERING) and not change.operators.isdisjoint(_SATURATING)


def patch_for(
    diff: Diff, change: Change, boundary: Boundary, real: dict[str, Any], factors: Mapping[str, Factors]
) -> Patch | None:
    """The smallest images that test a change, with odd sides if possible. None if it needs the real size."""
    steps = change.original.steps
    affine = is_affine(diff, change)
    extents = {np.shape(real[name])[2:] if is_float(real[name]) else () for name in boundary.free}
    sides = zip(diff.flows, change.regions, strict=True)
    is_local = all(step.proto.op_type in LOCAL for side in sides for step, _ in _steps_on_data(*side))
    if boundary.steps or not is_local or not extents or () in extents:
        return None
    channels_first = {step.reads[0] for step in steps if step.proto.op_type in CHANNELS_FIRST_LAYERS | POOLS}
    channels_first.update(name for name in boundary.needs if name in factors and factors[name].has_channels_first)
    for step in reversed(steps):
        if affine and step.op == "Concat" and step.outputs[0] in channels_first and attribute(step.proto, "axis") == 1:
            channels_first.update(step.reads)
    span, stride = _receptive_field(diff.original, steps)
    if span + stride > _LARGEST_PATCH or not channels_first.issuperset(boundary.needs):
        return None
    if len(extents) == 1:
        return Patch((span + stride) | 1)
    # Leaves of several resolutions, as in a DenseNet, still fit together if the side is a multiple of the stride.
    # Such a side doesn't test odd sizes, so both models must have the same strided nodes.
    widest: tuple[int, ...] = max(extents)
    first, second = (
        [(step.op, list(step.proto.attribute)) for step in region.steps if _stride_of(step) > 1]
        for region in change.regions
    )
    if first == second and affine and all(_is_strided(widest, size, stride) for size in extents):
        return Patch(stride * (ceil(span / stride) + 1), widest[-1])
    return None


def _receptive_field(flow: Dataflow, steps: list[Step]) -> tuple[int, int]:
    """The width of the input that one result depends on, and the total stride, if the steps run one after another."""
    span, stride = 1, 1
    for step in steps:
        weights = flow.initializer_of(step.reads[1]) if "Conv" in step.op and step.reads[1:] else None
        kernel = attribute(step.proto, "kernel_shape") or (weights.dims[2:] if weights is not None else ())
        span += stride * (max(kernel, default=1) - 1) * max(attribute(step.proto, "dilations") or [1])
        stride *= _stride_of(step)
    return span, stride


def _stride_of(step: Step) -> int:
    return int(max(attribute(step.proto, "strides") or [1]))


def _is_strided(large: tuple[int, ...], small: tuple[int, ...], stride: int) -> bool:
    """Whether the image size `small` is `large` downsampled by a whole factor that divides `stride`."""
    ratio = large[-1] // max(1, small[-1])
    return ratio > 0 and stride % ratio == 0 and large == tuple(ratio * size for size in small)


def _steps_on_data(flow: Dataflow, region: Region) -> Iterator[tuple[Step, list[bool]]]:
    """Yield each step whose result depends on the leaves' values, with a flag for each input that is constant.

    That leaves out `Expand(CastLike(0, x), shape)`, which is how PyTorch's dynamo exporter writes a missing bias.
    """
    constants: set[str] = set()
    for step in region.steps:
        is_constant = [name in constants or flow.is_constant(name) for name in step.reads]
        if (step.op == "CastLike" and any(is_constant[:1])) or (step.op in REARRANGING and all(is_constant)):
            constants.update(step.outputs)
        else:
            yield step, is_constant


def _is_scaling(product: Step, is_constant: list[bool]) -> bool:
    """Whether a product or quotient only multiplies or divides one variable input by constants."""
    return is_constant.count(False) == 1 and (product.op != "Div" or is_constant[1])


def _data_leaves(diff: Diff, region: Region) -> set[str]:
    """The leaves whose values a region reads, except for those that are computed from shapes."""
    read = {name for step in region.steps if step.op not in READS_SHAPE_ONLY for name in step.reads}
    return {name for name in region.leaves if name in read and name not in diff.facts[0].shape_tensors}
