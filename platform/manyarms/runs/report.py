"""`report.html`: one page that needs no network."""

import base64
from collections.abc import Mapping, Sequence

import jinja2

from manyarms.experiment.figures import Figure, Listing
from manyarms.runs.files import write_atomically
from manyarms.runs.folder import RunFolder


def write_report(
    folder: RunFolder, title: str, summary: Mapping[str, str], figures: Sequence[Figure]
) -> None:
    from manyarms.runs.charts import draw  # Matplotlib is slow to import

    templates = jinja2.Environment(loader=jinja2.PackageLoader("manyarms.runs"), autoescape=True)
    # Inside an <img>, an SVG can run no script and fetch nothing.
    images = [None if isinstance(f, Listing) else base64.b64encode(draw(f)).decode() for f in figures]
    page = templates.get_template("report.html").render(
        title=title,
        summary=summary,
        figures=zip(figures, images, strict=True),
        experiment=folder.experiment.read_text(encoding="utf-8"),
    )
    write_atomically(folder.report, page.encode(errors="replace"))
