"""A report as one HTML file that loads nothing. It can be read without its script, which sorts and filters."""

import base64
import hashlib
from collections.abc import Iterator
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from bnfold.report.contents import Name, Numeric, Page, pieces
from bnfold.report.html.plots import drawn


def render(page: Page) -> Iterator[str]:
    environment = Environment(
        loader=PackageLoader("bnfold.report.html", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["numeric"] = lambda title: isinstance(title, Numeric)
    style, script = (files("bnfold.report.html").joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    # The page's policy lets this one script run, and no other.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assets = {"style": Markup(style), "script": Markup(script), "digest": Markup(digest)}
    return environment.get_template("page.html").generate(page=page, pieces=pieces, as_name=Name, drawn=drawn, **assets)
