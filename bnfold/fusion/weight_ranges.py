"""Tracks the range of each channel's weights. Per-tensor quantization loses precision when they differ widely."""

from dataclasses import replace

import numpy as np

from bnfold.fusion.result import Ranges, Span
from bnfold.graph.dtypes import Array
from bnfold.graph.index import Node
from bnfold.graph.proto import text
from bnfold.wording import counted

# A typical channel then has at most 16 of int8's 127 steps, and has lost at least one bit to the fold.
_WIDE, _WIDENED = 8, 2
_LAYERS_NAMED = 3

# For each layer, the largest weight of each output channel, before and after a change.
Maxima = dict[Node, tuple[Array, Array]]


class WeightRanges:
    """A layer's spread is the largest weight of its widest channel over that of its median channel."""

    def __init__(self) -> None:
        self._ranges: dict[Node, Ranges] = {}

    def note_folded(self, maxima: Maxima) -> None:
        for node, (before, after) in maxima.items():
            self._ranges[node] = replace(self._so_far(node, before), folded=_span(after))

    def note_equalized(self, maxima: Maxima) -> None:
        for node, (before, after) in maxima.items():
            self._ranges[node] = replace(self._so_far(node, before), folded=_span(before), equalized=_span(after))

    def ranges(self) -> list[Ranges]:
        """In topological order, and under the names that the layers have by now."""
        nodes = sorted(node for node in self._ranges if not node.removed)
        return [replace(self._ranges[node], layer=text(node.output), node=node.label) for node in nodes]

    def _so_far(self, node: Node, before: Array) -> Ranges:
        return self._ranges.get(node) or Ranges("", "", span := _span(before), span)


def spread_warnings(ranges: list[Ranges]) -> list[str]:
    spreads = ((layer.folded.spread, layer.original.spread, layer.node) for layer in ranges)
    wide = [(after, before, name) for after, before, name in spreads if after >= max(_WIDE, _WIDENED * before)]
    if not wide:
        return []
    worst = [f"`{name}` ({before:.0f}x to {after:.0f}x)" for after, before, name in sorted(wide, reverse=True)]
    return [
        f"folding made the channels' weight ranges more uneven in {counted(len(wide), 'layer')}, most of all in "
        f"{', '.join(worst[:_LAYERS_NAMED])}; if you quantize next, use a scale per channel or add --equalize"
    ]


def _span(maxima: Array) -> Span:
    live = np.sort(maxima[maxima > 0])
    return Span(*live[[0, (len(live) - 1) // 2, -1]].tolist()) if len(live) else Span(0, 0, 0)
