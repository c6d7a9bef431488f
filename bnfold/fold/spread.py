"""Notices folds that spread a layer's channel ranges, which costs a per-tensor quantizer its precision."""

import numpy as np

from bnfold.model.dtypes import Array
from bnfold.model.graph import Node

# A typical channel then has at most 16 of int8's 127 steps, and has lost at least one bit to the fold.
_WIDE, _WIDENED = 8, 2
_LAYERS_NAMED = 3


class Spread:
    """A layer's spread is the largest weight of its widest channel over that of its median channel."""

    def __init__(self) -> None:
        self._peaks: dict[Node, tuple[Array, Array]] = {}

    def note(self, peaks: dict[Node, tuple[Array, Array]]) -> None:
        for node, (before, after) in peaks.items():
            self._peaks[node] = self._peaks.get(node, (before,))[0], after

    def warnings(self) -> list[str]:
        wide = [
            (after, before, node.label)
            for node, peaks in self._peaks.items()
            if not node.removed
            and (after := _spread(peaks[1])) >= _WIDE
            and after >= _WIDENED * (before := _spread(peaks[0]))
        ]
        if not wide:
            return []
        worst = [f"`{name}` ({before:.0f}x to {after:.0f}x)" for after, before, name in sorted(wide, reverse=True)]
        return [
            f"folding spread the channels' weight ranges in {len(wide)} layer{'s' * (len(wide) > 1)}, most in "
            f"{', '.join(worst[:_LAYERS_NAMED])}; if you quantize next, quantize per-channel"
        ]


def _spread(peaks: Array) -> float:
    live = np.sort(peaks[peaks > 0])
    return float(live[-1] / live[(len(live) - 1) // 2]) if len(live) else 1.0
