"""A report as one HTML file that loads nothing."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from bnfold import __version__
from bnfold.report.contents import Name, Numeric, Page, pieces
from bnfold.report.html.plots import drawn


def render(page: Page) -> str:
    environment = Environment(
        loader=PackageLoader("bnfold.report.html", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["numeric"] = lambda title: isinstance(title, Numeric)
    template = environment.get_template("page.html")
    return template.render(page=page, pieces=pieces, as_name=Name, drawn=drawn, version=__version__)
