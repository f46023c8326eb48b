import json
import re
from pathlib import Path

import pytest
from scipy import stats
from typer.testing import CliRunner

import manyarms
from manyarms import InputError
from manyarms.cli import app
from manyarms.comparison.groups import grouped, read_runs
from manyarms.comparison.report import _labels, _overlaid, table
from manyarms.core.metrics import read_rows
from tests.promises.samples import STORED
from tests.reading import read_page

EXPERIMENT = {
    "job": "bandit",
    "data": {"builtin": "digits"},
    "policy": {"alpha": 0.25},
    "steps": 120,
    "log_every": 10,
}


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


def test_more_seeds_on_one_log_do_not_narrow_an_estimates_interval():
    Path("log.csv").write_text("arm,reward\n" + "a,0\nb,1\na,1\nb,1\nb,0\na,0\n" * 20)
    experiment = {
        "job": "evaluate",
        "data": {"log": "log.csv", "propensity": 0.5},
        "target": {"kind": "uniform"},
    }
    own = [manyarms.run(experiment | {"seed": n}, out=f"e{n}", progress=False) for n in range(3)]
    (group,) = manyarms.compare(["e0", "e1", "e2"])["groups"]
    found = group["results"]["estimates.ips"]
    assert found["intervals"][0] == [own[0]["estimates"]["ips"][side] for side in ("low", "high")]
    assert found["high"] - found["low"] > 0.15
    assert " to " in dict(table([group]))["estimates.ips"]


def measured(config):
    return {"size": 100 / config["a"] + config["value"], "ms": 2.0 * config["a"]}


def test_knob_runs_show_their_readings_their_winners_and_the_best_so_far():
    experiment = {
        "job": "knobs",
        "objective": f"{__name__}:measured",
        "knobs": {"a": {"range": [1, 20], "default": 1}, "value": {"options": [1, 2, 1024], "default": 2}},
        "metrics": {"size": {"goal": "minimize"}, "ms": {"goal": "minimize", "weight": 0, "max": 20}},
        "trials": 8,
    }
    own = [manyarms.run(experiment | {"seed": n}, out=f"k{n}", progress=False) for n in range(2)]
    results = manyarms.compare(["k0", "k1"])["groups"][0]["results"]
    assert results["best_config.value"] == {"values": [run["best_config"]["value"] for run in own]}
    assert results["best_readings.ms"]["values"] == [run["best_readings"]["ms"] for run in own]
    assert "importance" not in results
    (chart,) = _overlaid(grouped(read_runs([Path("k0"), Path("k1")])), ["seeds"])
    best = chart.series["seeds"]
    assert best == sorted(best, reverse=True)
    assert (best[0], best[-1]) == pytest.approx((102, results["best_value"]["mean"]))


def test_a_group_without_a_curve_keeps_its_colour_and_the_legend_names_the_tuner():
    experiment = {"job": "fedex", "data": {"builtin": "digits", "clients": 4}, "rounds": 2, "workers": 0}
    manyarms.run(experiment | {"tuner": "fedex"}, out="plain", progress=False)
    manyarms.run(experiment | {"tuner": "auto"}, out="auto", progress=False)
    labels = _labels(manyarms.compare(["plain", "auto"])["groups"])
    assert labels == ["tuner=fedex", "tuner=auto"]
    charts = _overlaid(grouped(read_runs([Path("plain"), Path("auto")])), labels)
    assert any("Not every group" in chart.caption for chart in charts)
    assert all(list(chart.series) == labels for chart in charts)


def test_settings_print_in_full_and_once():
    groups = [
        {"runs": ["a"], "seeds": [0], "settings": {"alpha": alpha}, "results": {"alpha": {"values": [alpha]}}}
        for alpha in (0.100001, 0.100002)
    ]
    assert table(groups)[2:] == [["alpha", "0.100001", "0.100002"]]


def test_runs_between_which_the_table_changed_are_not_averaged():
    experiment = {"job": "bandit", "data": {"table": "rows.csv", "label": "y"}, "steps": 18}
    for seed, rows in enumerate(["1,a\n2,b\n", "1,b\n2,a\n", "1,b\n2,a\n"]):
        Path("rows.csv").write_text("x,y\n" + rows * 9)
        manyarms.run(experiment | {"seed": seed}, out=f"t{seed}", progress=False)
    comparison = manyarms.compare(["t0", "t1", "t2"])
    assert [group["runs"] for group in comparison["groups"]] == [["t0"], ["t1", "t2"]]
    assert comparison["answer"] == "There is no winner: the runs used different data."


def test_the_page_opens_with_the_winner_or_says_that_there_is_none():
    def answer(*names):
        comparison = manyarms.compare(names)
        assert read_page(comparison["page"]).answer == comparison["answer"]
        return comparison["answer"]

    policies = {
        "random": {"kind": "random"},
        "ucb": {"kind": "ucb"},
        "twin": {"kind": "ucb", "ridge": 1.0001},
    }
    for name, policy in policies.items():
        for seed in range(3):
            own = {"policy": policy, "seed": seed, "steps": 400}
            manyarms.run(EXPERIMENT | own, out=f"{name}{seed}", progress=False)
    random, ucb, twin = ([f"{name}{seed}" for seed in range(3)] for name in policies)
    assert re.fullmatch(r"“.*ucb.*” wins, with mean_reward 0\.\d+ ± .*", answer(*random, *ucb))
    assert answer(*ucb, *twin).startswith("There is no clear winner")
    assert "one seed cannot show" in answer("random0", "ucb0")
    manyarms.run(EXPERIMENT | {"policy": policies["ucb"], "steps": 400, "cpus_per_worker": 0.5}, out="same")
    assert "are level" in answer("ucb0", "same")
    assert answer(*ucb).startswith("The runs differ only in their seed")


def test_the_better_of_two_evaluated_policies_wins():
    Path("log.csv").write_text("arm,reward\n" + "a,0\nb,1\na,1\nb,1\nb,1\na,0\n" * 100)
    data = {"log": "log.csv", "propensity": 0.5}
    for arm in "ab":
        experiment = {"job": "evaluate", "data": data, "target": {"kind": "constant", "arm": arm}}
        manyarms.run(experiment, out=arm, progress=False)
    assert manyarms.compare(["a", "b"])["answer"].startswith("“target.arm=b” wins, with estimates.dr ")


def other_system(config):
    return {"size": 1000.0 + config["a"]}


def test_knob_runs_are_ranked_by_what_they_reached_and_only_on_one_benchmark():
    def tuned(name, objective, highest, default):
        experiment = {"job": "knobs", "objective": f"{__name__}:{objective}", "trials": 8}
        knobs = {"a": {"range": [1, highest], "default": default}, "value": {"options": [1, 2], "default": 1}}
        metrics = {"size": {"goal": "minimize"}}
        return manyarms.run(experiment | {"knobs": knobs, "metrics": metrics}, out=name, progress=False)

    assert tuned("poor", "measured", 2, 1)["improvement"] > tuned("good", "measured", 4, 4)["improvement"]
    assert "default=4” did best, with best_value 26" in manyarms.compare(["poor", "good"])["answer"]
    tuned("other", "other_system", 2, 1)
    assert manyarms.compare(["poor", "other"])["answer"].endswith("the runs used different benchmarks.")
