"""Computes the positions of a plot's points, ticks and labels, for the template `plot.html`.

Horizontal positions are percentages, and vertical ones are pixels. So a plot fills any width without a script, and its
text and markers keep their size.
"""

import re
from collections import Counter
from itertools import pairwise
from math import ceil, floor, inf, isfinite, log10

from bnfold.report.contents import Plot
from bnfold.wording import printable

# In pixels.
_AREA_HEIGHT, _LINE_HEIGHT = 220, 19
# The margin on both sides, in percent, so that no marker covers a tick's label.
_MARGIN = 2
_MOST_TICKS = 8
# The ticks within one power of ten, from fine to coarse.
_LOGARITHMIC_TICKS = ((1, 1.2, 1.5, 2, 3, 5, 7), (1, 2, 5))
# The characters of a callout that fit on a phone, and on a desktop or on paper.
_CALLOUT_LENGTHS = (42, 84)
# Splits a name into numbers and words, each with the punctuation before it. A very long word is split further.
_PART = re.compile(r"[\W_]{0,4}(?:\d{1,12}|[^\W\d_]{1,12})|.")


class PlotLayout:
    """The axes and the callouts of one plot, and the mapping from its values to positions."""

    def __init__(self, plot: Plot) -> None:
        self._plot = plot
        points = [point for series in plot.series for point in series.points]
        places = [*(point.x for point in points), *plot.x_span]
        self._left = floor(min(places))
        self._right = max(ceil(max(places)), self._left + 1)
        self.x_ticks = [tick for tick in _round_numbers(self._left, self._right) if self._left <= tick <= self._right]

        levels = {self._level(value) for value in (*(point.y for point in points), plot.goal) if value is not None}
        finite = [*filter(isfinite, levels)] or [0.0]
        ticks = (_logarithmic_ticks if plot.is_logarithmic else _round_numbers)(min(finite), max(finite))
        # Infinite values, and zero on a logarithmic axis, are drawn one tick beyond the axis's end.
        step = (ticks[-1] - ticks[0]) / (len(ticks) - 1)
        self._lowest, self._highest = ticks[0] - step * (-inf in levels), ticks[-1] + step * (inf in levels)
        labels = {tick: plot.y_label(10.0**tick if plot.is_logarithmic else tick) for tick in ticks}
        labels |= {level: name for level, name in ((-inf, plot.below), (inf, plot.above)) if level in levels}

        # Each callout has a line of its own above the plot's area.
        named = sorted(point for point in points if point.callout)
        shortener = _Shortener({printable(point.node) for point in points})
        self.callouts = [
            (point, [shortener.fit(printable(point.callout), room) for room in _CALLOUT_LENGTHS], _LINE_HEIGHT * row)
            for row, point in enumerate(named, 1)
        ]
        self._top = _LINE_HEIGHT * (len(named) + 1)
        self.bottom = self._top + _AREA_HEIGHT
        self.y_ticks = [(self._pixels(level), label) for level, label in labels.items()]

    def x(self, place: float) -> str:
        share = (place - self._left) / (self._right - self._left)
        return f"{_MARGIN + share * (100 - 2 * _MARGIN):.2f}%"

    def y(self, value: float) -> float:
        return self._pixels(self._level(value))

    def _level(self, value: float) -> float:
        """Converts a value to the y axis's scale, linear or logarithmic. NaN counts as infinite."""
        if self._plot.is_logarithmic and value <= 0:
            return -inf
        if isfinite(value):
            return log10(value) if self._plot.is_logarithmic else value
        return -inf if value < 0 else inf

    def _pixels(self, level: float) -> float:
        share = (self._highest - level) / (self._highest - self._lowest)
        return round(self._top + _AREA_HEIGHT * min(max(share, 0), 1), 1)


def _round_numbers(low: float, high: float) -> list[float]:
    """Evenly spaced whole numbers that enclose a range."""
    least = max((high - low) / (_MOST_TICKS - 2), 1)
    power = 10 ** floor(log10(least))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)
    first = floor(low / step)
    return [count * step for count in range(first, max(ceil(high / step), first + 1) + 1)]


def _logarithmic_ticks(low: float, high: float) -> list[float]:
    """Ticks at round numbers for a logarithmic axis, which cover `low` to `high` and at least a factor of two.

    The arguments and the ticks are base-10 logarithms.
    """
    high = max(high, low + log10(2))
    for factors in _LOGARITHMIC_TICKS:
        ticks = [power + log10(factor) for power in range(floor(low), ceil(high) + 1) for factor in factors]
        first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
        if len(enclosing := [tick for tick in ticks if first <= tick <= last]) <= _MOST_TICKS:
            return enclosing
    return _round_numbers(low, high)


class _Shortener:
    """Shortens node names by dropping the parts that most of them share, and keeping those that tell them apart."""

    def __init__(self, names: set[str]) -> None:
        self._total = len(names)
        self._counts = Counter(key for name in names for key in {key for _, key in _keyed_parts(name)})

    def fit(self, text: str, room: int) -> str:
        """Shortens the text to at most `room` characters, with an ellipsis wherever parts were dropped."""
        parts = _keyed_parts(text)
        # Of parts that are equally common, the later ones are kept, since a name's end is the most specific.
        kept = sorted(range(len(parts)), key=lambda at: (self._commonness(*parts[at]), -at))[:room]
        while True:
            with_gaps = "".join(part if at in kept else "…" for at, (part, _) in enumerate(parts))
            if len(shortened := re.sub("…[…./_]*", "…", with_gaps)) <= room:
                return shortened
            kept.pop()

    def _commonness(self, part: str, key: str) -> int:
        """Ranks a part by the share of the names that have it. Parts of a lower rank are kept first.

        The share is rounded to quarters, so that similar words tie and are dropped from left to right, with fewer gaps.
        """
        quarters = round(4 * self._counts[key] / self._total)
        # A block's number is short and says the most.
        return -1 if part[-1].isdecimal() and quarters < 4 else quarters


def _keyed_parts(text: str) -> list[tuple[str, str]]:
    """Splits a name into words and numbers, each with a key for counting how many names contain it.

    A number's key includes the word before it, so the 1 of `block1` differs from that of `conv1`.
    """
    parts = pairwise(["", *_PART.findall(text)])
    return [(part, before + part if part[-1].isdecimal() else part) for before, part in parts]
