"""Lays a plot out for `plot.html`.

Across, positions are percentages, and downward they are pixels. So a plot fills any width with its text and its markers
at one size, and needs no script.
"""

import re
from collections import Counter
from itertools import pairwise
from math import ceil, floor, inf, isfinite, log10

from bnfold.report.contents import Plot
from bnfold.wording import printable

# In pixels.
_AREA_HEIGHT, _LINE_HEIGHT = 220, 19
# In percent, on both sides, so that no marker lies on a tick's label.
_MARGIN = 2
_MOST_TICKS = 8
# The ticks within one power of ten, from fine to coarse.
_LOGARITHMIC_TICKS = ((1, 1.2, 1.5, 2, 3, 5, 7), (1, 2, 5))
# As many characters as a phone has room for, and as a desktop or a sheet of paper has.
_CALLOUT_LENGTHS = (42, 84)
# A number or a word, with the punctuation before it. A very long one is several parts, so that some of it fits.
_PART = re.compile(r"[\W_]{0,4}(?:\d{1,12}|[^\W\d_]{1,12})|.")


class PlotLayout:
    def __init__(self, plot: Plot) -> None:
        self._plot = plot
        points = [point for series in plot.series for point in series.points]
        places = [*(point.x for point in points), *plot.x_span]
        self._left, self._right = floor(min(places)), max(ceil(max(places)), floor(min(places)) + 1)
        self.x_ticks = [tick for tick in _round_numbers(self._left, self._right) if self._left <= tick <= self._right]

        levels = {self._level(value) for value in (*(point.y for point in points), plot.goal) if value is not None}
        finite = [*filter(isfinite, levels)] or [0.0]
        ticks = (_logarithmic_ticks if plot.is_logarithmic else _round_numbers)(min(finite), max(finite))
        # The points that the axis can't hold lie one step beyond it.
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
        """On the axis's own scale. NaN counts as infinite."""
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
    """The logarithms of round numbers that enclose a range of logarithms, and at least a factor of two."""
    high = max(high, low + log10(2))
    for factors in _LOGARITHMIC_TICKS:
        ticks = [power + log10(factor) for power in range(floor(low), ceil(high) + 1) for factor in factors]
        first, last = max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high)
        if len(enclosing := [tick for tick in ticks if first <= tick <= last]) <= _MOST_TICKS:
            return enclosing
    return _round_numbers(low, high)


class _Shortener:
    """Leaves out what most of a plot's names share, so that what tells them apart stays."""

    def __init__(self, names: set[str]) -> None:
        self._total = len(names)
        self._counts = Counter(key for name in names for key in {key for _, key in _keyed_parts(name)})

    def fit(self, text: str, room: int) -> str:
        parts = _keyed_parts(text)
        # Among equals, the end of a name is its most specific part.
        kept = sorted(range(len(parts)), key=lambda at: (self._commonness(*parts[at]), -at))[:room]
        while True:
            with_gaps = "".join(part if at in kept else "…" for at, (part, _) in enumerate(parts))
            if len(shortened := re.sub("…[…./_]*", "…", with_gaps)) <= room:
                return shortened
            kept.pop()

    def _commonness(self, part: str, key: str) -> int:
        """Coarse, so that words that are about as common go from left to right, which leaves fewer gaps."""
        quarters = round(4 * self._counts[key] / self._total)
        # A block's number is short and says the most.
        return -1 if part[-1].isdecimal() and quarters < 4 else quarters


def _keyed_parts(text: str) -> list[tuple[str, str]]:
    """Each part with what it is counted as. A number counts with its word: `block1` is not `conv1`."""
    parts = pairwise(["", *_PART.findall(text)])
    return [(part, before + part if part[-1].isdecimal() else part) for before, part in parts]
