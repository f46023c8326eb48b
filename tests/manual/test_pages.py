"""What can be held against the manual without running anything. `test_snippets.py` runs its code."""

import re

import pytest

import manyarms
from manyarms.api import copy_examples
from manyarms.core.kinds import KINDS
from manyarms.core.yaml_files import parse_yaml
from tests.manual.pages import PAGES, blocks, documented_keys, pages_with, prose
from tests.schema import keys_of

SHARED = ["experiments", "tune"]
REFERENCE = {
    "bandit": ["bandits", "tables"],
    "fedex": ["fedex", "fedex-policies", "tables"],
    "knobs": ["knobs", "atune"],
    "evaluate": ["evaluate"],
    "offline": ["offline"],
    "episodic": ["episodic"],
}


def reference(kind):
    return [entry for page in SHARED + REFERENCE[kind] for entry in documented_keys(page)]


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_has_every_setting_and_no_other(kind):
    schema = set(keys_of(kind))
    documented = {key for key, _ in reference(kind)}
    blocks_of_keys = {key.rsplit(".", depth)[0] for key in schema for depth in (1, 2)}
    assert not schema - documented
    assert not documented - schema - blocks_of_keys


@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_gives_the_schemas_defaults(kind):
    fields = keys_of(kind)
    stated = {key: parse_yaml(text, key).value for key, text in reference(kind) if text and key in fields}
    actual = {key: fields[key].get_default(call_default_factory=True) for key in stated}
    fixed = {
        key: default for key, default in actual.items() if default is not None
    }  # the rest follow the data
    assert len(fixed) > 5
    assert {key: stated[key] for key in fixed} == fixed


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
