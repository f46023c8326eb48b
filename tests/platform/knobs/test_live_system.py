"""Systems made of scratch files that behave as servers do: they restart, crash, complain and refuse."""

from pathlib import Path

import pytest
from scipy import stats

from manyarms import InputError, RunError
from manyarms.knobs.commands import Control, Setting
from manyarms.knobs.job import KnobsJob
from manyarms.knobs.settings import KnobsSettings
from manyarms.knobs.verdict import Gain


def knob(name, now, options, **more):
    Path(name).write_text(f"{now}\n")
    return {"options": options, "get": f"cat {name}", "set": f"echo $value > {name}"} | more


def tune(knobs, benchmark="echo 1", **more):
    """The result and the trials, without the cost of a run folder and a report."""
    given = {"engine": "random", "repeats": 0, "metrics": {"m": {"pattern": r"^(\d+)$"}}} | more
    job = KnobsJob(KnobsSettings(job="knobs", knobs=knobs, benchmark=benchmark, **given))
    job.folder = Path.cwd()
    trials = []
    try:
        job.start(None)
        while not job.finished:
            trials += job.step()["trials"]
        return job.result(), trials
    finally:
        job.close()


def read(*names):
    return [Path(name).read_text().strip() for name in names]


def test_a_restart_does_not_lose_what_was_set_on_the_running_system():
    knobs = {"live": knob("live", 1, [1, 2]), "boot": knob("boot", 1, [1, 2, 3], restart=True)}
    result, trials = tune(knobs, "cat live", start="echo 9 > live")
    assert [trial["value"] for trial in trials] == [trial["config"]["live"] for trial in trials]
    assert (result["trial_count"], read("live", "boot")) == (6, ["1", "1"])


def test_a_system_that_a_trial_brought_down_is_started_again():
    Path("up").touch()
    knobs = {
        "live": knob("live", 1, [1, 2, 3], set="[ -e up ] && echo $value > live"),
        "boot": knob("boot", 1, [1], restart=True),
    }
    result, _ = tune(knobs, "[ $KNOB_LIVE = 1 ] && echo 1 || rm up", start="touch up")
    assert (result["failed_trials"], read("live", "up")) == (2, ["1", ""])


def test_start_takes_a_knob_without_set_from_its_variable():
    Path("n").write_text("5\n")
    knobs = {"n": {"options": [5, 3], "default": 5, "restart": True}}
    result, _ = tune(knobs, "cat n", start="echo $KNOB_N > n", apply=True)
    assert (result["best_value"], read("n")) == (3, ["3"])
    KnobsJob.undo(Path.cwd())
    assert read("n") == ["5"]


def test_knobs_that_bound_each_other_are_set_in_an_order_that_works():
    knobs = {
        "low": knob("low", 1, [1, 5], set="[ $value -le $(cat high) ] && echo $value > low"),
        "high": knob("high", 2, [6]),
    }
    assert tune(knobs, constraints=["low == 5"])[0]["failed_trials"] == 0


def test_a_knob_that_is_not_active_has_its_original_value():
    knobs = {"mode": knob("mode", 0, [0, 1, 2, 3]), "extra": knob("extra", 7, [1, 2], only_if="mode == 1")}
    _, trials = tune(knobs, "cat extra", repeats=2, finalists=5)
    assert {trial["value"] for trial in trials if trial["config"]["mode"] != 1} == {7}


def test_a_knob_that_another_moved_is_put_back():
    knobs = {"a": knob("a", 1, [1, 2], set="echo $value | tee a > b"), "b": knob("b", 5, [5])}
    tune(knobs)
    assert read("a", "b") == ["1", "5"]


def test_a_warning_is_not_part_of_a_value_nor_is_its_case():
    result, _ = tune({"a": knob("a", "wal", ["WAL", "OFF"], get="echo Warning >&2; cat a")})
    assert (result["baseline_config"], result["trial_count"], read("a")) == ({"a": "WAL"}, 2, ["wal"])


@pytest.mark.parametrize(
    ("get", "message"),
    [
        ("cat missing | sort", "only an error"),
        ("cat a a", "several lines"),
        ("sed -n 2p a", "gave nothing"),
        ("echo '[1] 2'", "could not be put back"),
    ],
)
def test_nothing_is_changed_if_the_original_could_not_be_put_back(get, message):
    with pytest.raises(RunError, match=message):
        tune({"a": knob("a", 1, [1, 2], get=get, set="[ $value -gt 0 ] && echo $value > a")}, "touch ran")
    assert (read("a"), Path("ran").exists()) == (["1"], False)


def test_a_fraction_may_read_back_with_fewer_digits():
    control = Control("", "", restart=False)
    assert control.shows("0.123457", Setting("0.123456789"))
    assert not control.shows("1000000", Setting("1000001"))


def test_no_gain_is_claimed_over_a_baseline_that_fails_in_the_finals():
    with pytest.raises(RunError, match="the baseline fails"):
        tune({"x": {"options": [2, 1]}}, "[ $KNOB_X = 1 -o $ITERATION = 1 ] && echo $KNOB_X", repeats=3)


def test_a_cold_first_run_does_not_inflate_a_combined_gain():
    metrics = {name: {"pattern": r"(\d+)"} for name in "ab"}
    benchmark = "[ $ITERATION = 1 ] && echo 1000 || echo $KNOB_X"
    result, _ = tune({"x": {"options": [100, 110], "default": 110}}, benchmark, metrics=metrics, repeats=3)
    assert result["improvement"] == pytest.approx(0.1)
    assert "a weighted gain of 10.0%" in KnobsJob.reporter.answer(result)


def test_a_noisy_baseline_does_not_let_the_interval_save_over_all_of_the_time():
    baseline = [30, 35, 40, 45]
    benchmark = "[ $KNOB_X = 2 ] && echo 2 || { echo >> runs; echo $((20 + 5 * $(wc -l < runs))); }"
    result, _ = tune({"x": {"options": [1, 2]}}, benchmark, repeats=4)
    least, most = stats.ttest_1samp(baseline, 0).confidence_interval()
    assert (result["improvement_low"], result["improvement_high"]) == pytest.approx(
        (1 - 2 / least, 1 - 2 / most)
    )
    assert Gain.of([80] * 4, baseline, 1, 1).shares([80] * 4, baseline, 1) == pytest.approx(
        (80 / most - 1, 80 / least - 1)
    )


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_run_does_not_start_on_a_system_that_another_left_changed(elsewhere):
    file = str(Path("level").resolve()) if elsewhere else "level"
    knobs = {"level": knob(file, 3, [3, 4])}
    settings = KnobsSettings(job="knobs", knobs=knobs, benchmark="echo 1", metrics={"m": {"pattern": "(1)"}})
    killed = KnobsJob(settings)
    killed.folder = Path("killed")
    killed.folder.mkdir()
    killed.start(None)
    killed.step()
    killed.step()
    Path("other").mkdir()
    folder = Path("other" if elsewhere else ".").resolve()
    with pytest.raises(InputError, match="level was '3'. Run: manyarms restore .*killed"):
        tune(knobs, folder=folder)
    KnobsJob.undo(killed.folder)
    assert tune(knobs, folder=folder)[0]["baseline_config"] == {"level": 3}
