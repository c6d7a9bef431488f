"""Renders a report as one self-contained HTML file. JavaScript is needed only to search and sort."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from bnfold.report.contents import Name, Names, Numeric, Obstacle, Page, pieces
from bnfold.report.html.plots import PlotLayout
from bnfold.wording import printable

# A browser may break a line at a hyphen or a space. These patterns find what must stay on one line: a flag, or a number
# with its exponent or unit. In a name, only flags are kept whole, since a name can be longer than a line.
_NUMBER = r"-?[\d.,]{0,12}\d"
_FLAG = rf"--[a-z][a-z-]{{1,22}}(?: {_NUMBER})?"
_UNBROKEN_IN_NAMES = re.compile(rf"(?<!\S)({_FLAG})(?!\S)")
_UNBROKEN = re.compile(rf"({_FLAG}|{_NUMBER}(?:e[-+]\d\d| dB| ms))")


def render(page: Page) -> Iterator[str]:
    """Yields the HTML in pieces, so that a large report is never in memory as a whole."""
    environment = Environment(
        loader=PackageLoader("bnfold.report.html", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests |= {
        "numeric": lambda title: isinstance(title, Numeric),
        "names": lambda cell: isinstance(cell, Names),
        "obstacle": lambda cell: isinstance(cell, Obstacle),
    }
    environment.filters |= {"text": _text, "name": lambda name: _text(Name(name)), "printable": printable}
    environment.globals |= {"layout_of": PlotLayout}
    style, script = (files("bnfold.report.html").joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    # The page's Content-Security-Policy allows only the script with this hash.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": Markup(style), "script": Markup(script), "digest": Markup(digest)}
    return environment.get_template("page.html").generate(page=page, **assets)


def _text(text: str) -> Markup:
    """Escapes a text for HTML, with its names in <code>. Markup's `format` and `join` do the escaping."""
    return Markup().join(
        Markup("<code>{}</code>").format(_with_unbroken(piece, _UNBROKEN_IN_NAMES))
        if is_name
        else _with_unbroken(piece, _UNBROKEN)
        for piece, is_name in pieces(text)
    )


def _with_unbroken(text: str, pattern: re.Pattern[str]) -> Markup:
    """Wraps each match of the pattern in a span that the browser won't break across lines."""
    return Markup().join(
        Markup('<span class="unbroken">{}</span>').format(part) if position % 2 else part
        for position, part in enumerate(pattern.split(text))
    )
