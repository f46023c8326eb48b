"""Read a report's content without a browser."""

import json
from dataclasses import dataclass
from pathlib import Path

from bs4 import BeautifulSoup


@dataclass(frozen=True)
class Page:
    name: str
    answer: str
    summary: dict[str, str]
    text: str
    """All the text outside the charts."""
    charts: dict[str, dict]
    """Plotly's `data` and `layout`, by title."""
    tables: dict[str, list[list[str]]]
    """The header and the rows, by title."""
    links: dict[str, str]
    """Targets by their text."""


def read_page(page):
    """Read a page from its path or its bytes."""
    html = page if isinstance(page, bytes) else Path(page).read_bytes()
    content = BeautifulSoup(html.decode().partition("<script")[0], "html.parser").find(id="page")
    return Page(
        name=content.h1.text,
        answer=content.find(id="answer").text,
        summary={label.text: label.find_next("dd").text for label in content("dt")},
        text=content.text,
        charts={chart["aria-label"]: json.loads(chart["data-spec"]) for chart in content(class_="chart")},
        tables={
            table.find_previous("h2").text: [[cell.text for cell in row(["th", "td"])] for row in table("tr")]
            for table in content("table")
        },
        links={link.text: link["href"] for link in content("a")},
    )
