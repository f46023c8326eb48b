"""Whole pages in Chromium, on a phone."""

from pathlib import Path

import pytest

import manyarms
from tests.promises.samples import RUNS
from tests.support import DIGITS, crash, folder_of

FONT_SIZES = "texts => texts.map((text) => parseFloat(getComputedStyle(text).fontSize))"


@pytest.fixture
def answer_of(browser):
    def answer_of(path):
        browser.set_viewport_size({"width": 390, "height": 800})
        browser.goto(Path(path).absolute().as_uri())
        browser.evaluate("manyarms.ready")
        assert browser.locator(".chart .main-svg").count()
        assert min(browser.locator(".chart text").evaluate_all(FONT_SIZES)) >= 12
        assert browser.evaluate("document.documentElement.scrollWidth") <= 390
        return browser.text_content("#answer")

    return answer_of


def test_an_unfinished_run_and_an_undecided_evaluation(run, answer_of):
    assert answer_of(manyarms.report(crash(DIGITS, "out"))).startswith("The run has not finished")
    Path("log.csv").write_text("arm,reward\n" + "a,0\nb,1\na,1\nb,0\n" * 30)
    data = {"log": "log.csv", "propensity": 0.5}
    result = run({"job": "evaluate", "data": data, "target": {"kind": "uniform"}})
    assert "better" not in result["verdict"]
    assert "0.5" in answer_of(folder_of(result) / "report.html")


def test_a_failed_run(run, answer_of):
    result = run(RUNS["offline"], {"algorithm.lr": 1e30, "log_every": 1})
    assert answer_of(folder_of(result) / "report.html").startswith("The run failed. A loss")


@pytest.mark.slow
def test_a_grid_of_many_seeds_names_its_winner_and_leads_to_each_trial(run, answer_of, browser):
    policy = {"kind": {"grid_search": ["random", "ucb"]}}
    result = run(DIGITS | {"policy": policy, "seed": {"grid_search": list(range(11))}})
    page = folder_of(result) / "report.html"
    assert "ucb wins" in answer_of(page)
    for link in (0, -1):  # the last trials share one copy of the chart library
        browser.goto(page.as_uri())
        name = browser.locator("td a").nth(link).text_content()
        browser.locator("td a").nth(link).click()
        browser.wait_for_url(f"**/trials/{name}/report.html")
        assert answer_of(page.parent / "trials" / name / "report.html").startswith("The bandit earned")
