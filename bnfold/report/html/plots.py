"""Draws a plot as SVG that lies within the page, so that the page's style and script apply to it."""

from collections.abc import Sequence
from math import ceil, floor, isfinite, log10
from xml.etree import ElementTree

import pygal
from markupsafe import Markup
from pygal.etree import etree
from pygal.style import Style

from bnfold.report.contents import Plot, Point
from bnfold.wording import printable

# Narrow enough for a phone to show its text at about this size.
_WIDTH, _HEIGHT, _FONT = 400, 250, 13
# A series with more points keeps the highest and the lowest of each run of neighbours.
_MOST_POINTS = 300
_MOST_TICKS = 5
_STYLE = Style(label_font_size=_FONT, major_label_font_size=_FONT, title_font_size=_FONT)

# pygal would otherwise build its tree with lxml where that is installed.
etree.to_etree()


def drawn(plot: Plot) -> Markup:
    heights = [height for each in plot.series for point in each.points if isfinite(height := _height(plot, point))]
    ticks = _ticks(min(heights, default=0), max(heights, default=1), whole=plot.is_logarithmic)
    labels = {tick: plot.y_label(10.0**tick if plot.is_logarithmic else tick) for tick in ticks}
    step = ticks[1] - ticks[0]

    def placed(point: Point) -> dict[str, object]:
        height, attributes = _height(plot, point), {"tabindex": "-1", "aria-label": printable(point.label)}
        if not isfinite(height):
            height, name = (ticks[0] - step, plot.below) if height < 0 else (ticks[-1] + step, plot.above)
            labels[height], attributes["data-outside"] = name, "true"
        return {"value": (point.x, height), "tooltip": printable(point.label), "node": attributes}

    series = [[*map(placed, _thinned(plot, each.points))] for each in plot.series]
    places = [point.x for each in plot.series for point in each.points]
    across = _ticks(min(places), max(places), whole=not plot.has_lines)
    chart = pygal.XY(
        width=_WIDTH,
        height=_HEIGHT,
        margin=8,
        margin_right=20,
        style=_STYLE,
        css=[],
        js=[],
        show_legend=False,
        truncate_label=-1,
        dots_size=3,
        stroke=plot.has_lines,
        x_title=plot.x_title,
        y_title=plot.y_title,
        x_labels=[{"value": each, "label": f"{each:g}"} for each in across],
        y_labels=[{"value": each, "label": label} for each, label in sorted(labels.items())],
        xrange=(across[0], across[-1]),
        range=(min(labels), max(labels)),
    )
    for each, points in zip(plot.series, series, strict=True):
        chart.add(each.name, points)
    return _bare(chart.render_tree())


def _height(plot: Plot, point: Point) -> float:
    if plot.is_logarithmic and isfinite(point.y):
        return log10(point.y) if point.y > 0 else -float("inf")
    return point.y


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Round numbers that enclose a range."""
    least = max((high - low) / (_MOST_TICKS - 1), 1 if whole else 0.5)
    step = next(each * 10 ** floor(log10(least)) for each in (1, 2, 5, 10) if each * 10 ** floor(log10(least)) >= least)
    first = floor(low / step)
    return [round(each * step, 6) for each in range(first, max(ceil(high / step), first + 1) + 1)]


def _thinned(plot: Plot, points: Sequence[Point]) -> list[Point]:
    ordered, size = sorted(points), ceil(2 * len(points) / _MOST_POINTS)
    if len(points) <= _MOST_POINTS:
        return ordered
    runs = (ordered[start : start + size] for start in range(0, len(ordered), size))
    return sorted({choose(run, key=lambda each: _height(plot, each)) for run in runs for choose in (min, max)})


def _bare(svg: ElementTree.Element) -> Markup:
    """Without pygal's own style, script, date and identifier, and the notes that only its script reads."""
    for parent in list(svg.iter()):
        parent[:] = [each for each in parent if each.tag not in (ElementTree.Comment, "defs", "desc", "rect")]
    svg[:] = [each for each in svg if each.tag == "g"]
    svg.attrib = {"viewBox": svg.attrib["viewBox"]}
    return Markup(ElementTree.tostring(svg, "unicode"))
