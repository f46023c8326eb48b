import json
import re
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import manyarms
from manyarms import InputError
from manyarms.core.folder import RunFolder
from tests.reading import read_page
from tests.support import DIGITS, FEDEX, before_each_step, contents, crash, folder_of, reproducible, rows_of


def test_a_run_folder_holds_what_the_manual_says(run):
    result = run(DIGITS)
    folder = folder_of(result)
    assert json.loads((folder / "result.json").read_text()) == result
    assert reproducible(run(folder / "experiment.yaml")) == reproducible(result)
    assert manyarms.load(folder / "policy.safetensors").regression.counts.sum() == 300
    page = read_page(folder / "report.html")
    assert page.name == folder.name
    regret = next(chart for title, chart in page.charts.items() if "egret" in title)
    assert {trace["name"] for trace in regret["data"]} == {"random policy", "bandit"}


def test_the_fedex_report_shows_losses_entropy_and_every_hyperparameter(run):
    page = (folder_of(run(FEDEX)) / "report.html").read_text()
    titles = set(re.findall("<h2>(.*?)</h2>", page))
    assert {"Validation losses", "Entropy", *(f"Probabilities: {name}" for name in FEDEX["space"])} <= titles


def test_an_unfinished_run_has_a_report_too():
    folder = crash(DIGITS, "out")
    with (folder / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 15, "mean_re')
    assert "stands at step 12" in manyarms.report(folder).read_text()


def test_a_run_that_raises_has_a_report_that_says_so_until_it_is_resumed():
    def action(_run, taken):
        if taken == 2:
            raise LookupError("the simulator broke")

    with before_each_step(action), pytest.raises(LookupError):
        manyarms.run(DIGITS, out="out", progress=False)
    failed = "The run failed: LookupError: the simulator broke (see error.txt)"
    assert read_page("out/report.html").answer == read_page(manyarms.report("out")).answer == failed
    assert "in action" in Path("out/error.txt").read_text()
    manyarms.resume("out", progress=False)
    assert read_page("out/report.html").answer.startswith("The bandit earned")
    assert not Path("out/error.txt").exists()


def test_tensorboard_has_each_row_once_after_a_resume():
    result = manyarms.resume(crash(DIGITS, "out"), progress=False)
    events = EventAccumulator("out", purge_orphaned_data=False).Reload().Scalars("regret")
    assert [(event.step, event.value) for event in events] == [
        (r["step"], r["regret"]) for r in rows_of(result)
    ]


def test_no_run_overwrites_another():
    folders = {folder_of(manyarms.run(DIGITS | {"steps": 1}, progress=False)) for _ in range(3)}
    assert {folder.parent.name for folder in folders} == {"runs"}
    assert len(folders) == 3
    before = contents("runs")
    with pytest.raises(InputError, match="already holds"):
        manyarms.run(DIGITS, out=folders.pop())
    assert contents("runs") == before


def test_a_run_that_is_going_cannot_be_resumed():
    folder = crash(DIGITS, "out")
    with RunFolder(folder).locked(), pytest.raises(InputError, match="in use"):
        manyarms.resume(folder)
