import json
from pathlib import Path

import pytest
from scipy import stats
from typer.testing import CliRunner

import manyarms
from manyarms import InputError
from manyarms.cli import app
from manyarms.comparison.groups import grouped, read_runs
from manyarms.comparison.report import _overlaid
from manyarms.runs.metrics import read_rows
from tests.promises.samples import STORED

EXPERIMENT = {"job": "bandit", "data": {"builtin": "digits"}, "steps": 120, "log_every": 10}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Three seeds of one setting, and a shorter run of another."""
    folder = tmp_path_factory.mktemp("runs")
    changes = [{"seed": 0}, {"policy.alpha": 2, "steps": 60}, {"seed": 1}, {"seed": 2}]
    return {
        str(folder / f"[b]<{n}>"): manyarms.run(
            EXPERIMENT, overrides=own, out=folder / f"[b]<{n}>", progress=False
        )
        for n, own in enumerate(changes)
    }


def test_seeds_are_grouped_with_students_interval(runs):
    seeds, single = manyarms.compare(runs)["groups"]
    assert (seeds["seeds"], single["settings"]) == ([0, 1, 2], {"steps": 60, "policy.alpha": 2})
    rewards = [runs[name]["mean_reward"] for name in seeds["runs"]]
    found = seeds["results"]["mean_reward"]
    assert (found["low"], found["high"]) == pytest.approx(stats.ttest_1samp(rewards, 0).confidence_interval())
    assert single["results"]["mean_reward"]["low"] is None


def test_a_groups_curve_is_its_mean_and_ends_with_its_runs(runs):
    groups = grouped(read_runs(list(map(Path, runs))))
    regret = next(chart for chart in _overlaid(groups, ["seeds", "short"]) if "egret" in chart.title)
    last = [read_rows(run.folder.metrics)[-1]["regret"] for run in groups[0]]
    assert regret.series["seeds"][-1] == pytest.approx(sum(last) / 3)
    assert [x for x, y in zip(regret.x, regret.series["short"], strict=True) if y == y][-1] == 60


def test_the_command_prints_a_table_or_json_and_names_stay_text(runs):
    printed = CliRunner().invoke(app, ["compare", *runs, "--out", "page.html"]).stdout
    assert ["policy.alpha", "0.25", "2"] in [line.split() for line in printed.splitlines()]
    assert "[b]<1>" in printed
    assert "[b]&lt;1&gt;" in Path("page.html").read_text()
    assert json.loads(CliRunner().invoke(app, ["compare", *runs, "--json"]).stdout) == manyarms.compare(runs)


def test_what_cannot_be_compared_is_named(runs):
    first = next(iter(runs))
    Path("log.csv").write_text("arm,reward\n" + "a,0\nb,1\n" * 5)
    evaluation = {
        "job": "evaluate",
        "data": {"log": "log.csv", "propensity": 0.5},
        "target": {"kind": "uniform"},
    }
    manyarms.run(evaluation, out="other", progress=False)
    for other, message in {
        "other": "one of job: evaluate",
        first: "two or more",
        STORED / "grid-1" / "run": "is a grid",
        STORED / "run-bandit-1" / "run": "has not finished",
        ".": "not a run folder",
    }.items():
        with pytest.raises(InputError, match=message):
            manyarms.compare([first, other])
    with pytest.raises(InputError, match=r"ends in \.html"):
        manyarms.compare(runs, out="log.csv")
    assert not Path("comparison.html").exists()
