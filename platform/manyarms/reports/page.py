"""Render a report as one HTML file that needs no network."""

import base64
import functools
import gzip
import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import jinja2

from manyarms.reports.charts import plotly_spec
from manyarms.reports.figures import Code, Figure, Link, Listing, printable

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("manyarms.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.globals["plotly_spec"] = plotly_spec
_TEMPLATES.filters["printable"] = printable
_TEMPLATES.tests |= {
    "code": lambda figure: isinstance(figure, Code),
    "link": lambda cell: isinstance(cell, Link),
    "listing": lambda figure: isinstance(figure, Listing),
}


def render_page(
    name: str,
    answer: str,
    summary: Mapping[str, str],
    figures: Sequence[Figure],
    settings: str,
    *,
    script: str = "",
    library: str | None = None,
) -> bytes:
    """Render a whole page as UTF-8.

    Args:
        name: The heading, such as the run's name.
        answer: What was found, in one sentence.
        summary: Labelled lines to show under the answer.
        figures: The charts, tables and text blocks, in order.
        settings: The text of the settings, which is folded away at the end.
        script: Trusted JavaScript to run. It may fetch `render_content`'s output from the page's own
            server, and show it with `manyarms.redraw(html)`.
        library: The relative path of a file that holds `chart_library()`, for pages that share one copy.
            By default, the page holds the library itself.
    """
    scripts = [files("manyarms.reports").joinpath("templates/page.js").read_text(encoding="utf-8")]
    scripts += [script] if script else []
    allowed = [_script_hash(text.encode()) for text in scripts]
    packed = None
    if library:
        allowed += ["'self'", "file:"]
    elif script or not all(isinstance(figure, Listing | Code) for figure in figures):
        packed, library_hash = _packed_library()
        allowed.append(library_hash)
    policy = "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data: blob:; "
    policy += f"style-src 'unsafe-inline'; script-src {' '.join(allowed)}"
    policy += "; connect-src 'self'" if script else ""
    content = {"name": name, "answer": answer, "summary": summary, "figures": figures, "settings": settings}
    return _render("page.html", **content, policy=policy, scripts=scripts, packed=packed, library=library)


def render_content(
    name: str, answer: str, summary: Mapping[str, str], figures: Sequence[Figure], settings: str
) -> bytes:
    """Render only what a page shows, without styles or scripts. The arguments are those of `render_page`."""
    return _render(
        "content.html", name=name, answer=answer, summary=summary, figures=figures, settings=settings
    )


def chart_library() -> bytes:
    """Return the source of plotly.js."""
    return files("plotly").joinpath("package_data/plotly.min.js").read_bytes()


@functools.cache
def _packed_library() -> tuple[str, str]:
    """Return the library as base64 of gzip, which is under half its size, and the hash that lets it run."""
    source = chart_library()
    return base64.b64encode(gzip.compress(source, compresslevel=1, mtime=0)).decode(), _script_hash(source)


def _script_hash(source: bytes) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source).digest()).decode()}'"


def _render(template: str, **values: Any) -> bytes:
    return _TEMPLATES.get_template(template).render(values).encode(errors="replace")
