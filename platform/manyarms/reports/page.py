"""`report.html`: one page that needs no network."""

import base64
from collections.abc import Mapping, Sequence

import jinja2

from manyarms.reports.figures import Figure, Listing


def render_page(title: str, summary: Mapping[str, str], figures: Sequence[Figure], experiment: str) -> bytes:
    """The page as UTF-8: the summary, the figures in order, and the text of the experiment file."""
    from manyarms.reports.charts import draw  # Matplotlib is slow to import

    templates = jinja2.Environment(loader=jinja2.PackageLoader("manyarms.reports"), autoescape=True)
    # Inside an <img>, an SVG can run no script and fetch nothing.
    images = [None if isinstance(f, Listing) else base64.b64encode(draw(f)).decode() for f in figures]
    page = templates.get_template("report.html").render(
        title=title, summary=summary, figures=zip(figures, images, strict=True), experiment=experiment
    )
    return page.encode(errors="replace")
