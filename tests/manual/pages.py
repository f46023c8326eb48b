"""The manual, as the tests read it."""

import re

from tests.support import ROOT

PAGES = {path.stem: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def pages_with(*languages):
    return sorted(page for page in PAGES if any(blocks(page, language) for language in languages))


def prose(page):
    return re.sub(r"^```.*?^```", "", PAGES[page].read_text(), flags=re.DOTALL | re.MULTILINE)
