"""What can be held against the manual without running anything. `test_snippets.py` runs its code."""

import re

import pytest

import manyarms
from manual import settings
from manyarms.api import copy_examples
from manyarms.core.yaml_files import parse_yaml
from tests.manual.pages import PAGES, blocks, pages_with, prose


def test_the_reference_of_settings_is_current_and_explains_every_key():
    text = settings.page()
    assert re.findall(r"^\| `(\S+)` .*\|  \|$", text, re.MULTILINE) == []
    assert settings.PAGE.read_text() == text, "run `make docs`"


@pytest.mark.parametrize("page", pages_with("yaml"))
def test_every_experiment_passes_check(page):
    """A block without `job` changes the one before it on the page."""
    copy_examples(".")
    with manyarms.LiveBandit(
        "shop.sqlite", manyarms.ItemBandit(bits=8)
    ) as live:  # the page on serving has one
        for _ in range(9):
            live.reward(live.rank({}, [{"id": "hat"}]).id, 1)
    experiment = {"job": "fedex", "data": {"builtin": "digits"}}
    for block in blocks(page, "yaml"):
        values = parse_yaml(block, page).value
        experiment = values if "job" in values else experiment | values
        assert manyarms.check(experiment).settings["job"] == experiment["job"]


@pytest.mark.parametrize("page", sorted(PAGES))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target.stem), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert {page for page in PAGES if f"{page}.md" not in prose("README")} == {"README"}
