"""The manual, as the tests read it."""

import re

from tests.support import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def pages_with(*languages):
    return sorted(page for page in PAGES if any(blocks(page, language) for language in languages))


def prose(page):
    return re.sub(r"^```.*?^```", "", PAGES[page].read_text(), flags=re.DOTALL | re.MULTILINE)


def documented_keys(page):
    """From the tables headed `key | default`: each dotted key, and the default if it is a plain value."""
    tables = re.findall(r"^\| key(?: under `(\S+)`)? \| default \|.*\n.*\n((?:\|.*\n)+)", prose(page), re.M)
    for block, rows in tables:
        for row in rows.splitlines():
            names, defaults = (cell.strip() for cell in row.split("|")[1:3])
            keys = re.findall(r"`([\w.]+)`", names)
            values = defaults.split(", ")
            plain = len(keys) == len(values) and all(
                re.fullmatch(r"`[^`]+`|true|false|[\d.,e-]+", v) for v in values
            )
            for key, value in zip(keys, values if plain else [None] * len(keys), strict=True):
                yield f"{block}.{key}".lstrip("."), value and re.sub(r"`|,(?=\d{3})", "", value)
