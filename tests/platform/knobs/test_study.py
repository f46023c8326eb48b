"""Targets, trade-offs, earlier runs and time limits."""

import itertools
import math
import shutil
import sys
import time
from collections import Counter, namedtuple
from pathlib import Path

import numpy as np
import pytest
import yaml

import manyarms
from manyarms import InputError, Options, RunError
from manyarms.knobs import job as job_module
from manyarms.knobs import measuring, study
from manyarms.knobs.job import KnobsJob
from manyarms.knobs.settings import KnobsSettings
from manyarms.reports.figures import Scatter
from tests.support import crash, reproducible, rows_of

LEVEL = {"level": {"range": [1, 19], "default": 2}}
summary = KnobsJob.reporter.summary
answer = KnobsJob.reporter.answer


@pytest.fixture
def experiment(monkeypatch):
    def experiment(objective, knobs=LEVEL, **more):
        monkeypatch.setattr(sys.modules["__main__"], "objective", objective, raising=False)
        return {"job": "knobs", "objective": "__main__:objective", "knobs": knobs} | more

    return experiment


def steps(experiment):
    """The job, its result and its rows, without the cost of a run folder and a report."""
    job = KnobsJob(KnobsSettings(**experiment))
    job.folder = Path.cwd()
    job.start(None)
    rows = []
    while not job.finished:
        rows.append(job.step())
    return job, job.result(), rows


def compress(config):
    return {"size": 100 - 3 * config["level"], "ms": 4 * config["level"]}


def searched(rows):
    return [trial["config"] for row in rows for trial in row["trials"] if trial["phase"] == "search"]


def test_a_baseline_that_misses_a_bound_is_tuned_until_it_meets_it(experiment):
    job, result, _ = steps(
        experiment(compress, trials=24, metrics={"ms": {}, "size": {"weight": 0, "max": 79}})
    )
    assert (result["best_config"], result["improved"], result["failed_trials"]) == ({"level": 7}, True, 0)
    assert answer(result).startswith(
        "The best configuration meets size ≤ 79, which the baseline misses; in ms, it is 250.0% worse"
    )
    assert job.status == "best so far: ms 28, size 79"
    assert job.artifacts()["tuner.safetensors"].best_config == {"level": 7}


def test_a_bound_that_nothing_meets_is_said_with_the_nearest(experiment):
    metrics = {"size": {}, "ms": {"goal": "maximize", "weight": 0, "min": 100}}
    _, result, _ = steps(experiment(compress, trials=20, metrics=metrics))
    assert (result["improved"], result["bounds_met"], result["best_config"]) == (False, False, {"level": 2})
    assert answer(result) == "No configuration was shown to meet ms ≥ 100."
    assert summary(result)["Nearest"] == "size 43, ms 76, with level=19"


def test_a_noisy_bound_keeps_a_safe_gain_and_lets_no_unsafe_one_through(experiment):
    rng = np.random.default_rng(1)

    def noisy(config):
        return {
            "size": 100 - 3 * config["level"] + config["x"] / 9,
            "ms": 4 * config["level"] * rng.normal(1, 0.1),
        }

    given = experiment(
        noisy, LEVEL | {"x": {"range": [0, 9]}}, metrics={"size": {}, "ms": {"weight": 0, "max": 42}}
    )
    levels = [steps(given | {"seed": seed})[1]["best_config"]["level"] for seed in range(10)]
    assert sum(7 <= level <= 10 for level in levels) >= 9


def test_a_finalist_beats_a_baseline_that_meets_its_bound_however_much_safer_others_are(experiment):
    rng = np.random.default_rng(0)

    def noisy(config):
        return {"size": 100 - config["level"], "ms": [1, 1, 80, 99][config["level"]] + rng.normal(0, 3)}

    knobs = {"level": {"range": [0, 3], "default": 2}}
    metrics = {"size": {}, "ms": {"max": 100}}
    _, result, _ = steps(experiment(noisy, knobs, metrics=metrics, trials=12))
    assert [finalist["config"] for finalist in result["finalists"]] == [{"level": 3}]


@pytest.mark.parametrize(("cost", "ending"), [(105, "was 5.0% worse."), (100, "did exactly as well.")])
def test_without_noise_the_answer_is_that_the_baseline_is_best(experiment, cost, ending):
    _, result, _ = steps(experiment(lambda config: 100 if config["level"] == 2 else cost, trials=14))
    assert answer(result) == f"The baseline is best: the best finalist {ending}"


def test_the_front_holds_what_no_trial_beats_and_is_drawn(experiment):
    def wasteful(config):
        return {"size": 100 - 3 * config["level"], "rate": 80 - config["level"] - config["waste"]}

    knobs = {"level": {"range": [1, 5]}, "waste": [3, 0]}
    _, result, rows = steps(experiment(wasteful, knobs, metrics={"size": {}, "rate": {"goal": "maximize"}}))
    configs = [{"level": level, "waste": 0} for level in (5, 4, 3, 2, 1)]
    assert result["pareto_front"] == [{"config": config, "readings": wasteful(config)} for config in configs]
    (chart,) = (each for each in KnobsJob.reporter.figures(rows) if each.title == "The Pareto front")
    assert chart.groups["the front"] == [(75, 85), (76, 88), (77, 91), (78, 94), (79, 97)]


@pytest.mark.parametrize(("names", "trials"), [("ab", 30), ("abc", 30), ("ab", 6)])
def test_no_point_of_a_chart_beats_its_front_however_noisy_the_readings(experiment, names, trials):
    rng = np.random.default_rng(0)

    def noisy(config):
        return {name: 50 + (-1) ** n * config["level"] + 5 * rng.normal() for n, name in enumerate(names)}

    _, _, rows = steps(experiment(noisy, metrics={name: {} for name in names}, trials=trials))
    charts = [each for each in KnobsJob.reporter.figures(rows) if each.title.startswith("The Pareto front")]
    assert len(charts) == len(names) * (len(names) - 1) // 2
    for chart in charts:
        points = np.array([point for group in chart.groups.values() for point in group])
        assert not any((points < point).all(axis=1).any() for point in chart.groups["the front"])


def test_the_page_has_the_whole_best_configuration_to_the_last_digit(experiment):
    knobs = {"rate": {"range": [0.0, 1.0]}, "mode": ["on"], "limit": [math.inf]}
    _, result, _ = steps(experiment(lambda config: 2 - config["rate"], knobs, trials=14))
    (block,) = KnobsJob.reporter.result_figures(result)
    assert yaml.safe_load(block.text) == {
        "rate": result["best_config"]["rate"],
        "mode": "on",
        "limit": math.inf,
    }
    assert answer(result).startswith(f"The best configuration is {result['improvement']:.1%} better")


def test_the_report_gives_figures_as_people_write_them_and_says_when_no_knob_matters(experiment):
    rng = np.random.default_rng(0)
    _, result, rows = steps(experiment(lambda _: rng.normal(558_900, 20), trials=20))
    baseline = result["baseline_value"]
    search = KnobsJob.reporter.figures(rows)[0]
    assert isinstance(search, Scatter)
    assert search.y_marks == {f"baseline, {baseline:,.0f}": baseline}
    assert (summary(result)["Baseline"], result["importance"]) == (f"value {baseline:,.0f}", {"level": 0})
    assert "unknown" in summary(result)["What mattered"]


def bowl(config):
    return (config["x"] - 31) ** 2 + config.get("y", 0) + 1


def test_a_run_goes_on_from_earlier_ones_without_repeating_a_trial(experiment, run):
    first = run(experiment(bowl, {"x": {"range": [0, 30]}}, trials=16))
    wider = experiment(bowl, {"x": {"range": [10, 60]}}, trials=10, start_from="run-0")
    second = run(wider)
    assert (second["best_config"], second["earlier_trial_count"]) == ({"x": 31}, 16)
    resumed = manyarms.resume(crash(wider, "out"), progress=False)
    assert reproducible(resumed) == reproducible(second)
    shutil.rmtree("run-0")
    third = run(wider | {"start_from": ["run-1"], "engine": "random", "trials": 30})
    tried = [config["x"] for result in (second, third) for config in searched(rows_of(result))]
    assert len(set(tried)) == len(tried) > 20
    assert first["best_config"]["x"] not in tried
    assert (third["best_config"], third["finalists"][0]["trial"] < 0) == ({"x": 31}, True)


def test_earlier_trials_guide_a_search_with_another_knob(experiment, run):
    run(experiment(bowl, {"x": {"range": [0, 1000], "log": False}}, trials=30))
    knobs = {"x": {"range": [0, 500]}, "y": [0, 1]}
    _, _, rows = steps(experiment(bowl, knobs, trials=4, repeats=0, random_starts=10, start_from="run-0"))
    assert min(abs(config["x"] - 31) for config in searched(rows)) < 10
    for change, message in [
        ({"start_from": "nowhere"}, "holds no trials"),
        ({"knobs": LEVEL}, "tuned none of these knobs"),
        ({"metrics": {"ms": {}}}, "did not measure ms"),
    ]:
        with pytest.raises(InputError, match=f"start_from: .*{message}"):
            manyarms.check(experiment(bowl, knobs, start_from="run-0") | change)


@pytest.mark.parametrize(("limit", "trials"), [(600, 10_000), (100, 50), (10_000, 50)])
def test_max_seconds_bounds_the_run_and_keeps_time_for_the_finals(experiment, clock, limit, trials):
    def timed(config):
        clock[0] += 3 + config["x"]
        return 3 + config["x"]

    knobs = {"x": {"range": [0.0, 3.0], "default": 2.0}}
    _, result, _ = steps(experiment(timed, knobs, trials=trials, max_seconds=limit, engine="random"))
    assert 0.7 * limit < clock[0] <= limit or result["trial_count"] == trials
    assert result["improvement_low"] > 0


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    for module in (study, measuring, job_module):
        monkeypatch.setattr(module, "time", namedtuple("Clock", "monotonic")(lambda: now[0]))
    return now


def test_a_continued_run_keeps_time_for_an_earlier_best_that_is_slow(experiment, run, clock):
    def slow_unless_baseline(config):
        clock[0] += 1 if config["x"] == 1 else 25
        return 100 - config["x"]

    given = experiment(slow_unless_baseline, {"x": {"range": [1, 40]}}, trials=20)
    assert run(given)["best_config"] == {"x": 40}
    clock[0] = 0
    _, result, _ = steps(given | {"trials": 30, "start_from": "run-0", "max_seconds": 400})
    assert (result["improvement_low"] > 0, clock[0] <= 400) == (True, True)


def test_a_finalist_that_hangs_does_not_win_on_its_lucky_first_reading(experiment, monkeypatch):
    monkeypatch.setattr(study, "_MIN_CUTOFF_SECONDS", 0.1)
    monkeypatch.setattr(study, "_SPARED_SHARE", 0)
    seen = set()

    def hangs_when_repeated(config):
        time.sleep(600 * (config["x"] == 0 and 0 in seen) + 0.02)
        seen.add(config["x"])
        return config["x"]

    knobs = {"x": {"options": [0, 1, 2], "default": 2}}
    _, result, _ = steps(experiment(hangs_when_repeated, knobs, finalists=2, repeats=2, max_seconds=500))
    assert (result["best_config"], result["slow_trials"]) == ({"x": 1}, 2)


def test_no_gain_is_claimed_if_the_time_runs_out_before_the_finals(experiment, clock):
    def slowing(config):
        clock[0] += 1 if clock[0] < 5 else 100
        return -config["level"]

    _, result, _ = steps(experiment(slowing, trials=50, max_seconds=100))
    assert (result["improved"], result["out_of_time"]) == (False, True)
    assert "max_seconds ran out" in answer(result)


def test_a_baseline_within_the_noise_of_its_bound_is_said_to_be(experiment):
    readings = itertools.cycle([47, 54])

    def near(config):
        return {"cost": config["x"], "ms": next(readings) if config["x"] == 1 else 40}

    metrics = {"cost": {}, "ms": {"weight": 0, "max": 50}}
    _, result, _ = steps(experiment(near, {"x": [1, 2]}, repeats=4, metrics=metrics))
    assert "which the baseline may miss" in answer(result)
    assert (result["improved"], result["best_config"]) == (False, {"x": 2})
    assert "too near a bound" in summary(result)["Baseline"]


def test_an_earlier_run_s_failures_units_and_repeats_are_taken_into_account(experiment, run):
    calls = Counter()

    def lucky_at_first(config):
        calls[config["x"]] += 1
        seconds = 6 / (3 - config["x"]) + (calls[config["x"]] > 1)  # it fails at 3
        return {"a": f"{seconds} s", "b": 1}

    given = experiment(
        lucky_at_first,
        {"x": {"range": [1, 3], "default": 2}},
        trials=12,
        metrics={"a": {}, "b": {"weight": 0}},
    )
    first = run(given)
    second = run(given | {"start_from": "run-0", "repeats": 0})
    assert second["pareto_front"] == first["pareto_front"]
    assert "1 of those failed or were slow, and were not tried again" in summary(second)["Trials"]
    with pytest.raises(InputError, match="start_from: a had s in .*run-0, and has no unit now"):
        run(given | experiment(lambda _: {"a": 5, "b": 1}, given["knobs"], start_from="run-0"))


def test_a_job_takes_a_tuner_s_kinds_of_knob(experiment):
    knobs = {"a": range(1, 3), "b": manyarms.Range(1, 2).with_options(["off"]), "c": Options(["y", ""])}
    given = experiment(lambda config: config["a"] + (config["b"] != "off") + len(config["c"]), knobs)
    result = manyarms.resume(crash(given, "out"), progress=False)
    assert result["best_config"] == {"a": 1, "b": "off", "c": ""}


@pytest.mark.parametrize("how", ["objective", "benchmark"])
def test_a_trial_that_cannot_win_is_cut_short_and_is_not_broken(experiment, monkeypatch, how):
    monkeypatch.setattr(study, "_MIN_CUTOFF_SECONDS", 0.5)
    given = experiment(lambda config: time.sleep(config["x"]) or config["x"], {"x": [0, 600]}, max_failures=1)
    if how == "benchmark":
        metrics = {"s": {"pattern": r"(\d+)"}}
        given |= {"objective": None, "benchmark": "sleep $KNOB_X; echo $KNOB_X", "metrics": metrics}
    _, result, _ = steps(given | {"cutoff": 3})
    assert (result["slow_trials"], result["failed_trials"], Path("failures").exists()) == (1, 0, False)


def test_a_limit_that_the_baseline_outlasts_is_named(experiment, run):
    with pytest.raises(InputError, match="max_seconds: it is too short"):
        run(experiment(lambda _: time.sleep(600), max_seconds=0.2))


def test_a_checkpoint_does_not_grow_with_the_trials(experiment, run):
    for trials in (20, 200):
        run(experiment(bowl, {"x": {"range": [0.0, 1.0]}}, trials=trials, engine="random"))
    short, long = (Path(f"run-{n}/checkpoint/state.safetensors").stat().st_size for n in (0, 1))
    assert long < 1.1 * short


def test_a_made_up_baseline_meets_the_constraints(experiment):
    tried = []
    knobs = {"a": {"range": [0, 8]}, "b": {"range": [0, 8], "default": 1}}
    given = experiment(lambda config: tried.append(config) or 1, knobs, trials=12, constraints="a + b >= 4")
    assert steps(given)[1]["baseline_config"] == {"a": 3, "b": 1}
    assert min(sum(config.values()) for config in tried) >= 4


def test_a_job_takes_the_options_that_a_tuner_does_and_resumes_with_them(experiment):
    best = {"depth": math.inf, "layers": [64, 64], "limit": "off"}
    knobs = {
        "depth": {"options": [3, None, math.inf], "default": None},
        "layers": [{"wide": True}, [64, 64]],
        "limit": {"range": [1, 2], "options": ["off"]},
    }
    given = experiment(lambda config: sum(config[name] != best[name] for name in best), knobs, trials=26)
    result = manyarms.resume(crash(given, "out"), progress=False)
    assert result["baseline_config"] == {"depth": None, "layers": {"wide": True}, "limit": 1}
    assert result["best_config"] == best | {"depth": ".inf"}


def test_a_full_temporary_folder_is_named_and_the_system_is_put_back(run, monkeypatch):
    Path("a").write_text("3\n")
    Path("tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("tmp").resolve()))
    usage = shutil.disk_usage
    monkeypatch.setattr(
        shutil,
        "disk_usage",
        lambda path: usage(path)._replace(free=0) if Path(path, "fill").exists() else usage(path),
    )
    knobs = {"a": {"range": [1, 40], "get": "cat a", "set": "echo $value > a"}}
    benchmark = "[ $ITERATION = 3 ] && touch tmp/fill; echo 1"
    with pytest.raises(RunError, match="In trial 3, there is no space left in .*tmp"):
        run({"job": "knobs", "knobs": knobs, "benchmark": benchmark, "metrics": {"s": {"pattern": "(1)"}}})
    assert Path("a").read_text() == "3\n"


@pytest.mark.parametrize("trials", [2, 3, 4, 5, 7])
def test_a_short_run_claims_only_what_it_measured_twice(experiment, trials):
    rng = np.random.default_rng(trials)
    noise = experiment(lambda _: rng.normal(10), trials=trials)
    assert sum(steps(noise | {"seed": seed})[1]["improved"] for seed in range(40)) <= 3 * (trials > 3)
    result = steps(experiment(lambda config: 5 - config["x"], {"x": [0, 1]}, trials=trials))[1]
    assert (result["best_config"], result["improved"]) == ({"x": 1}, trials > 3)


@pytest.mark.parametrize(("bound", "level"), [({"ms": {"max": 40}}, 10), ({"spare": {"min": 8}}, 12)])
def test_a_metric_with_only_a_bound_is_a_condition_also_after_resuming(experiment, bound, level):
    given = experiment(
        lambda c: compress(c) | {"spare": 20 - c["level"]}, trials=24, metrics={"size": {}} | bound
    )
    assert manyarms.resume(crash(given, "out"), progress=False)["best_config"] == {"level": level}


def test_a_metric_that_may_be_better_high_needs_a_goal(experiment):
    for metrics in ({"qps": {}}, {"hitRate": {}}, {"val_accuracy": {}}, {"users": {"min": 9}}):
        with pytest.raises(InputError, match="Add goal"):
            manyarms.check(experiment(compress, metrics=metrics))
    manyarms.check(experiment(compress, metrics={"error_rate": {}, "loops": {}, "qps": {"goal": "minimize"}}))


def test_shares_without_defaults_get_a_baseline_that_adds_up(experiment):
    knobs = {name: {"range": [0.0, 1.0]} for name in "abcd"}
    result = steps(experiment(lambda config: config["a"], knobs, trials=8, constraints="a + b + c + d == 1"))[
        1
    ]
    assert result["baseline_config"] == dict.fromkeys("abcd", 0.25)


def test_options_may_hold_numpy_numbers_at_any_depth(experiment, run):
    knobs = {
        "a": Options([list(np.array([0.5, 0.25])), [np.float32(2)]]),
        "b": np.arange(2),
        "c": [{"k": np.int64(1)}],
    }
    result = run(experiment(lambda config: len(config["a"]) + config["b"], knobs, trials=10))
    assert result["best_config"] == {"a": [2.0], "b": 0, "c": {"k": 1}}
