"""The plots of an HTML report. They show positions and no names; the tables beside them have both."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bnfold.results import Comparison, LayerCloseness, Ranges
from bnfold.wording import error_and_limit

_BLUE, _RED, _GREY, _GREEN, _ORANGE = "#0969da", "#cf222e", "#6e7781", "#1a7f37", "#bc4c00"
_STYLE = {
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#eaeef2",
    "legend.frameon": False,
    # So that the same results give the same file.
    "svg.hashsalt": "bnfold",
}
# Past this many positions, the marks become one picture, whose size doesn't grow with them.
_MOST_AS_SHAPES = 1000
_INT8_STEP, _SMALLEST_RANGE = 1 / 127, 1e-3
_DROPS_MARKED = 3


class Plot(NamedTuple):
    address: str
    caption: str


def drawn(kind: str, items: Sequence[Any]) -> Plot:
    draw, caption = _PLOTS[kind]
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(10, 2.7), layout="constrained")
        for axes in draw(figure, items):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.set(xlabel="depth", xlim=(-1, len(items)))
            for marks in (*axes.lines, *axes.collections):
                marks.set_rasterized(len(items) > _MOST_AS_SHAPES)
        figure.legend(loc="outside upper right", ncols=5)
        figure.savefig(content := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return Plot(f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}", caption)


def _errors(figure: Figure, changes: Sequence[Comparison]) -> list[Axes]:
    axes, values = figure.subplots(), np.array([error_and_limit(each) for each in changes]).T
    shown = values[np.isfinite(values) & (values > 0)].clip(1e-18, 1e6)
    low, high = (shown.min() / 3, shown.max() * 3) if shown.size else (1e-8, 1e-4)
    (errors, allowed), passed = (
        np.nan_to_num(values, nan=np.inf).clip(low, high),
        np.array([each.passed for each in changes]),
    )
    depths = np.arange(len(changes))
    axes.hlines(allowed, depths - 0.5, depths + 0.5, _GREY, label="allowed")
    for chosen, marker, colour, label in ((passed, "o", _BLUE, "agrees"), (~passed, "X", _RED, "differs")):
        if chosen.any():
            size = 3.5 if marker == "o" else 9
            axes.plot(depths[chosen], errors[chosen], marker, color=colour, markersize=size, label=label, clip_on=False)
    axes.set(yscale="log", ylim=(low, high), ylabel="relative error")
    return [axes]


def _ranges(figure: Figure, ranges: Sequence[Ranges]) -> list[Axes]:
    stages = [("original", _GREY), ("folded", _ORANGE), ("equalized", _GREEN)][
        : 2 + any(each.equalized for each in ranges)
    ]
    panels, depths = list(figure.subplots(1, len(stages), sharey=True)), np.arange(len(ranges))
    for stage, (axes, (title, colour)) in enumerate(zip(panels, stages, strict=True)):
        spans = [each.stages[stage] for each in ranges]
        shares = np.array([[span.smallest, span.median] for span in spans]) / [[span.largest or 1] for span in spans]
        smallest, median = shares.clip(_SMALLEST_RANGE, 1).T
        axes.vlines(depths, smallest, 1, colour, alpha=0.35, linewidth=float(np.clip(120 / len(ranges), 0.5, 6)))
        axes.plot(depths, median, "o", color=colour, markersize=3, clip_on=False)
        axes.axhline(_INT8_STEP, color=_RED, linewidth=0.8, linestyle="--", label=None if stage else "one step of int8")
        axes.set(title=title, yscale="log", ylim=(_SMALLEST_RANGE, 1.2))
    panels[0].set_ylabel("share of the widest channel")
    return panels


def _signal(figure: Figure, layers: Sequence[LayerCloseness]) -> list[Axes]:
    axes, levels = figure.subplots(), np.array([each.snr_db for each in sorted(layers, key=lambda each: each.depth)])
    is_equal = levels == np.inf
    levels = np.where(is_equal, levels[~is_equal].max(initial=0) + 10, levels.clip(-20))
    axes.plot(
        np.where(is_equal, np.nan, levels),
        "o-",
        color=_BLUE,
        markersize=3,
        linewidth=1,
        label="a tensor of both models",
    )
    if is_equal.any():
        axes.plot(np.flatnonzero(is_equal), levels[is_equal], "^", color=_GREY, markersize=4, label="equal")
    if drops := [each.depth for each in layers[:_DROPS_MARKED] if each.drop_db > 0]:
        axes.plot(drops, levels[drops], "v", color=_RED, markersize=8, label="the largest drops")
    axes.set_ylabel("signal to noise, dB")
    return [axes]


_PLOTS: dict[str, tuple[Callable[[Figure, Sequence[Any]], list[Axes]], str]] = {
    "errors": (_errors, "Each change's error, against what rounding allows there. Zero lies on the lower edge."),
    "ranges": (
        _ranges,
        "A channel's range is its largest weight. Each bar runs from a layer's widest channel down to its narrowest, "
        "and the dot is its median. The lower they lie, the more one int8 scale for the whole layer loses.",
    ),
    "signal": (_signal, "Signal to noise at each tensor that the two models share, in running order."),
}
