"""Compares the input positions that Conv kernels cover, and adds up kernels that fit inside one another."""

from typing import Any, NamedTuple

import numpy as np

from bnfold.fusion.rewriting.plan import BIAS
from bnfold.fusion.rewriting.reasons import CannotFold
from bnfold.fusion.rewriting.view import View
from bnfold.fusion.rewriting.weights import ChannelLayout, maxima
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node
from bnfold.graph.tensors import InMemory, Tensor


class Window(NamedTuple):
    """A Conv's weights and bias, and the input positions that its kernel covers."""

    weights: Tensor
    bias: Array
    groups: int
    strides: tuple[int, ...]
    # For each spatial axis: the offsets of the kernel's elements from the output position (`taps`), and the output's
    # length minus the input's at a stride of 1 (`growth`).
    taps: tuple[range, ...]
    growth: tuple[int, ...]

    @property
    def channels(self) -> tuple[int, int]:
        """The numbers of input and output channels."""
        return self.weights.shape[1] * self.groups, self.weights.shape[0]

    def holds(self, other: "Window") -> bool:
        """Whether the other Conv's kernel fits inside this one, so that merging it adds no computation."""
        return (
            (self.channels, self.strides, self.growth) == (other.channels, other.strides, other.growth)
            and other.groups % self.groups == 0
            and all(set(theirs) <= set(ours) for ours, theirs in zip(self.taps, other.taps, strict=True))
        )


def identity(beside: Window) -> Window:
    """The identity as a depthwise Conv with a kernel of size 1, sized for the input of the Conv `beside`."""
    channels = beside.channels[0]
    spatial = len(beside.strides)
    weights = InMemory(np.ones((channels, 1, *[1] * spatial)), beside.weights.elem_type)
    return Window(weights, np.zeros(channels), channels, (1,) * spatial, (range(1),) * spatial, (0,) * spatial)


def of_conv(view: View, node: Node) -> Window | None:
    """A Conv's Window, or None if its weights are not constant, it is malformed, or its padding is not fixed."""
    try:
        weights = view.parameter(node, 1)
        bias = view.parameter(node, BIAS).wide() if node.input(BIAS) else np.zeros(weights.shape[:1])
    except CannotFold:
        return None
    kernel = weights.shape[2:]
    groups = node.attribute("group", 1)
    strides, dilations = (node.attribute(name) or [1] * len(kernel) for name in ("strides", "dilations"))
    pads = node.attribute("pads") or [0] * 2 * len(kernel)
    if not kernel or {len(strides), len(dilations), len(pads) / 2} != {len(kernel)} or bias.shape != weights.shape[:1]:
        return None
    if min(groups, *dilations) < 1 or weights.shape[0] % groups:
        return None
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    if (mode := node.attribute("auto_pad", "NOTSET")).startswith("SAME"):
        # With a stride, SAME padding depends on the input's size. For a kernel of size 1 it is negative, and with a
        # stride above 2 onnxruntime then crops the input by half of it.
        if any(stride > (1 if span else 2) for stride, span in zip(strides, spans, strict=True)):
            return None
        smaller = [span // 2 for span in spans]
        larger = [span - span // 2 for span in spans]
        pads = larger + smaller if mode == "SAME_LOWER" else smaller + larger
    taps = [range(-pad, span - pad + 1, step) for pad, span, step in zip(pads, spans, dilations, strict=False)]
    growth = [sum(pads[axis :: len(kernel)]) - span for axis, span in enumerate(spans)]
    return Window(weights, bias, groups, tuple(strides), tuple(taps), tuple(growth))


def summed(target: Window, terms: list[tuple[Window, Array]]) -> Array:
    """Sum the weights of several windows in the target's shape, each times a factor per output channel."""
    total = np.zeros(target.weights.shape)
    outputs, target_width = total.shape[:2]
    for window, factor in terms:
        taps: list[Any] = [_positions(theirs, ours) for ours, theirs in zip(target.taps, window.taps, strict=True)]
        scaled = window.weights.wide() * factor.reshape(-1, *[1] * (total.ndim - 1))
        if window.groups == target.groups:
            total[:, :, *taps] += scaled
        else:
            rows, width = np.arange(outputs)[:, None], window.weights.shape[1]
            first_column = rows // (outputs // window.groups) * width % target_width
            total[rows, first_column + np.arange(width), *taps] += scaled
    return total


def _positions(taps: range, among: range) -> slice:
    return slice(among.index(taps[0]), among.index(taps[-1]) + 1, max(1, taps.step // among.step))


def largest_in_sum(terms: list[tuple[Window, Array]]) -> Array:
    """An upper bound on the largest |weight| of each output channel that `summed` would return.

    It is much faster to compute than the sum itself.
    """
    largest = (maxima(window.weights, ChannelLayout(window.weights.shape, 0)) for window, _ in terms)
    return np.asarray(sum(values * np.abs(factor) for values, (_, factor) in zip(largest, terms, strict=True)))
