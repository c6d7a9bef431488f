"""Describes the sliding windows of nodes that stride, pad or slice, so that two such nodes can be compared."""

from collections.abc import Hashable, Sequence
from fractions import Fraction

import numpy as np

from bnfold.verification.probes.settings import Site

# The attributes that place a window, with their defaults.
_WINDOW = {"auto_pad": "NOTSET", "ceil_mode": 0, "count_include_pad": 0, "dilations": 1, "pads": 0, "strides": 1}
_WINDOW |= {"coordinate_transformation_mode": "half_pixel", "nearest_mode": "round_prefer_floor"}
# The longest period that a Resize's scale is taken to have. Each remainder of it costs a run of both models.
_LONGEST_PERIOD = 8


def axes_of(site: Site) -> Sequence[int]:
    """The input axes along which a node slices or strides."""
    if site.step.op == "Slice":
        starts = site.constants.get(1, site.attributes.get("starts", np.zeros(1)))
        return list(site.constants.get(3, site.attributes.get("axes", np.arange(starts.size))).tolist())
    return (-2, -1) if site.step.op in ("Resize", "Trilu") else range(-np.size(site.attributes.get("strides", ())), 0)


def stride_of(site: Site) -> int:
    """A node's stride. Input sizes that differ by a multiple of it are padded or rounded in the same way."""
    if site.step.op == "Slice":
        return int(abs(site.constants.get(4, np.ones(1))).max(initial=1))
    if site.step.op == "Resize":
        scales = site.constants.get(2, np.ones(1)).tolist()
        return max((Fraction(scale).limit_denominator(_LONGEST_PERIOD).denominator for scale in scales), default=1)
    is_window = "Transpose" not in site.step.op and "Unpool" not in site.step.op
    return int(site.attributes.get("strides", np.ones(1)).max(initial=1)) if is_window else 1


def window_of(site: Site) -> Hashable:
    """A key that is equal for two nodes that put their windows in the same places at any input size."""
    if site.step.op in ("Pad", "Slice"):
        return site.key
    weights = site.flow.initializer_of(site.step.reads[1]) if "Conv" in site.step.op else None
    kernel = site.attributes.get("kernel_shape", np.array([] if weights is None else weights.dims[2:]))
    given = ((name, site.attributes[name]) for name in _WINDOW if name in site.attributes)
    return *kernel.tolist(), *((name, *values.ravel()) for name, values in given if (values != _WINDOW[name]).any())
