import json
import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest

import manyarms
from manyarms import InputError, RunError
from manyarms.core.yaml_files import dump_yaml, parse_yaml
from manyarms.knobs.job import KnobsJob
from manyarms.knobs.report import best_configuration
from manyarms.knobs.settings import KnobsSettings
from tests.support import COMMAND, alive, before_each_step, crash, reproducible, rows_of, wait_until

SYSTEM = {
    "job": "knobs",
    "trials": 20,
    "knobs": {
        "level": {"range": [1, 9], "get": "cat level", "set": "echo $value > level"},
        "codec": {"options": ["gzip", "xz"], "get": "cat codec", "set": "echo $value > codec"},
    },
    "benchmark": "echo >> runs.log; l=$(cat level); echo seconds=$(( (l - 7) * (l - 7) + $(wc -c < codec) ))",
    "metrics": {"seconds": {"pattern": r"seconds=(\S+)"}},
}
OBJECTIVES = """
import os, subprocess, time

def plain(config):
    if config["x"] == 3:
        raise KeyError("my own bug")
    return {"cost": 10 - config["x"], "errors": config["x"] // 9}

def hostile(config):
    if config["x"] == 2:
        os._exit(1)
    if config["x"] == 3:
        time.sleep(60)
    return 10 - config["x"]
"""
FUNCTION = {"job": "knobs", "knobs": {"x": {"range": [1, 9]}}, "objective": "objectives:plain", "trials": 20}


@pytest.fixture(autouse=True)
def _system(_in_a_scratch_folder):
    Path("level").write_text("2\n")
    Path("codec").write_text("gzip\n")
    Path("objectives.py").write_text(OBJECTIVES)


def system():
    return Path("level").read_text().strip(), Path("codec").read_text().strip()


def trials_of(result):
    return [trial for row in rows_of(result) for trial in row["trials"]]


def test_it_finds_the_best_within_the_budget_and_puts_the_system_back(run):
    result = run(SYSTEM)
    assert (result["best_config"], result["baseline_value"], result["best_value"]) == (
        {"level": 7, "codec": "xz"},
        30,
        3,
    )
    assert (result["improvement"], result["trial_count"], Path("runs.log").read_text().count("\n")) == (
        0.9,
        20,
        20,
    )
    assert system() == ("2", "gzip")
    trials = trials_of(result)
    assert len({str(trial["config"]) for trial in trials if trial["phase"] != "final"}) == 14
    finals = [trial["repeats"] == 1 for trial in trials[14:]]
    assert [sum(finals[n : n + 2]) for n in (0, 2, 4)] == [1, 1, 1]
    assert "Which knobs mattered" in Path("run-0/report.html").read_text()


def test_apply_leaves_the_winner_until_restore(run):
    run(SYSTEM, {"apply": True})
    assert system() == ("7", "xz")
    assert manyarms.restore("run-0") == {"level": "2", "codec": "gzip"}
    assert system() == ("2", "gzip")


def test_an_original_outside_the_space_and_full_of_shell_code_goes_back_as_it_was(run):
    odd = "a  b; touch ran $(touch ran) 'c'"
    Path("codec").write_text(f"{odd}\n")
    assert run(SYSTEM)["baseline_config"] == {"level": 2, "codec": odd}
    assert (system(), Path("ran").exists()) == (("2", odd), False)


def test_only_a_changed_knob_that_needs_it_causes_a_restart(run):
    commands = {"stop": "true", "start": "cat codec >> started", "knobs.codec.restart": True}
    codecs = ["gzip", *(trial["config"]["codec"] for trial in trials_of(run(SYSTEM, commands))), "gzip"]
    assert Path("started").read_text().split() == [b for a, b in pairwise(codecs) if a != b]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (
            {"knobs.level.set": "[ $value != 7 ] && echo $value > level"},
            "setting level to 7 ended with status 1",
        ),
        ({"knobs.level.set": "echo $value | tr 7 8 > level"}, "set to '7', but reads back as '8'"),
        (
            {"benchmark": "[ $KNOB_LEVEL = 7 ] && echo oops && kill -SEGV $$; " + SYSTEM["benchmark"]},
            "signal 11",
        ),
        ({"benchmark": SYSTEM["benchmark"] + "; [ $l != 7 ] || echo seconds=oops"}, "'oops', not a number"),
        (
            {"benchmark": SYSTEM["benchmark"] + "; [ $l != 7 ] || echo seconds=-1", "metrics.seconds.min": 0},
            "under its min",
        ),
    ],
)
def test_a_failed_trial_keeps_its_output_and_never_wins(run, overrides, reason):
    result = run(SYSTEM, overrides | {"trials": 30})
    failed = [trial for trial in trials_of(result) if trial["error"]]
    assert [trial["config"]["level"] for trial in failed] == [7, 7]
    assert reason in Path(f"run-0/failures/{failed[0]['number']:04d}.log").read_text()
    assert (result["best_value"], system()) == (4, ("2", "gzip"))


def test_a_time_out_ends_the_whole_process_group(run):
    with pytest.raises(RunError, match="cannot go on: the baseline fails.*over 0.5 s"):
        run(SYSTEM, {"benchmark": "sleep 60 & echo $! > pid; wait", "timeout": 0.5})
    pid = int(Path("pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or not alive(psutil.Process(pid)), "the sleep to end", 5)


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("$ITERATION -gt 3", "the baseline fails. In trial 7"),
        ("$KNOB_LEVEL$KNOB_CODEC != 2gzip", "6 trials in a row"),
    ],
)
def test_failure_upon_failure_stops_the_run_and_restores(run, condition, message):
    with pytest.raises(RunError, match=f"cannot go on: {message}"):
        run(SYSTEM, {"benchmark": f"[ {condition} ] && exit 3; echo seconds=1", "max_failures": 6})
    assert system() == ("2", "gzip")


def test_a_restore_that_fails_says_so_and_puts_back_the_rest(run):
    Path("codec").write_text("0")
    with pytest.raises(RunError, match="(?s)NOT back as it was.*setting codec to 0.*manyarms restore"):
        run(SYSTEM, {"knobs.codec.set": "[ $value != 0 ] && echo $value > codec"})
    assert system()[0] == "2"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_restores_and_resume_finishes(run, number):
    with (
        before_each_step(lambda _, n: n == 4 and os.kill(os.getpid(), number)),
        pytest.raises(KeyboardInterrupt),
    ):
        manyarms.run(SYSTEM, out="out", progress=False)
    assert system() == ("2", "gzip")
    assert reproducible(manyarms.resume("out", progress=False)) == reproducible(run(SYSTEM))


def test_after_kill_9_the_benchmark_ends_and_the_originals_survive_a_resume():
    hang = "if [ $ITERATION = 5 -a ! -e pid ]; then echo $$ > pid; sleep 60; fi; "
    Path("e.yaml").write_text(dump_yaml(SYSTEM | {"benchmark": hang + SYSTEM["benchmark"]}))
    with subprocess.Popen([*COMMAND, "run", "e.yaml", "--out", "out"]) as process:
        wait_until(lambda: Path("pid").exists() and Path("pid").read_text(), "the fifth trial")
        benchmark = psutil.Process(int(Path("pid").read_text()))
        process.kill()
    wait_until(lambda: not alive(benchmark), "the benchmark to end", 10)
    left = system()
    originals = Path("out/originals.json").read_bytes()
    assert left != ("2", "gzip")
    manyarms.restore("out")
    assert system() == ("2", "gzip")
    Path("level").write_text("5")
    assert manyarms.resume("out", progress=False)["baseline_value"] == 30
    assert (system(), Path("out/originals.json").read_bytes()) == (("2", "gzip"), originals)


def test_a_python_objective_with_a_bound_resumes_exactly(run):
    experiment = FUNCTION | {"metrics": {"cost": {}, "errors": {"weight": 0, "max": 0}}}
    result = run(experiment)
    assert (result["best_config"], result["failed_trials"], result["system"]) == ({"x": 8}, 1, "untouched")
    assert any("my own bug" in log.read_text() for log in Path("run-0/failures").iterdir())
    assert reproducible(manyarms.resume(crash(experiment, "out"), progress=False)) == reproducible(result)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_an_objective_that_hangs_or_dies_is_a_failed_trial(run):
    result = run(
        FUNCTION, {"objective": "objectives:hostile", "timeout": 1, "knobs.x.range": [1, 4], "repeats": 0}
    )
    assert {t["error"] for t in trials_of(result)} == {
        None,
        "the objective took over 1 s",
        "the objective's process died",
    }


def test_several_metrics_combine_by_weight(run):
    metrics = {
        "time": {"pattern": r"t=(\d+)", "weight": 80},
        "rate": {"command": "echo '$out' | sed 's/.*r=//'", "goal": "maximize", "weight": 20},
    }
    benchmark = "[ $KNOB_X = 1 ] && echo t=10 r=100 || echo t=8 r=80"
    result = run(
        {"job": "knobs", "knobs": {"x": {"range": [1, 2]}}, "benchmark": benchmark, "metrics": metrics}
    )
    assert (result["best_value"], result["improvement"]) == pytest.approx((15, 0.15))


def noisy_result(seed, slope, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(
        sys.modules["__main__"],
        "noisy",
        lambda c: (100 - slope * c["x"]) * rng.lognormal(0, 0.05),
        raising=False,
    )
    knobs = {"x": {"range": [0.0, 1.0]}}
    job = KnobsJob(
        KnobsSettings(job="knobs", knobs=knobs, objective="__main__:noisy", engine="random", seed=seed)
    )
    job.start(None)
    while not job.finished:
        row = job.step()
    return row


def test_it_seldom_claims_a_gain_on_noise_and_its_interval_holds_a_real_one(monkeypatch):
    assert sum(noisy_result(seed, 0, monkeypatch)["improved"] for seed in range(60)) <= 6
    real = [noisy_result(seed, 30, monkeypatch) for seed in range(20)]
    assert all(r["improved"] for r in real)
    assert sum(r["improvement_low"] < 0.3 * r["best_config"]["x"] < r["improvement_high"] for r in real) >= 17


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"knobs.level.get": None}, "could not be put back"),
        ({"knobs.level.set": "echo 1"}, r"must hold \$value"),
        ({"knobs.level.range": [9, 1]}, "knobs.level: high is 1"),
        ({"knobs.level.restart": True}, "needs the commands stop and start"),
        ({"constraints": ["level > 9"]}, "no configuration was found"),
        ({"constraints": ["codec < 3"]}, "for a number"),
        ({"knobs.level.only_if": "kodec == 'xz'"}, "knobs.level.only_if: .* no knob"),
        ({"metrics.seconds.pattern": "seconds"}, "one group"),
        ({"workers": 2}, "one at a time"),
        ({"independent": True}, "disturb each other"),
        ({"repeats": 10}, "leave none for the search"),
        ({"seed": {"grid_search": [0, 1]}}, "all set knobs on one system"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        manyarms.check(SYSTEM, overrides=overrides)


def test_a_damaged_record_of_the_originals_changes_nothing(run):
    run(SYSTEM, {"apply": True})
    Path("run-0/originals.json").write_text(json.dumps({"format": 1}))
    with pytest.raises(InputError, match="damaged"):
        manyarms.restore("run-0")
    assert system() == ("7", "xz")


def test_a_default_that_leaves_the_other_knobs_no_baseline_is_named(run):
    knobs = {"a": {"range": [0.0, 1.0], "default": 0.9}, "b": {"range": [0.5, 1.0]}}
    measuring = {"benchmark": "echo 1", "metrics": {"cost": {"pattern": "(.+)"}}}
    with pytest.raises(InputError, match="no baseline was found that meets them. Give b a default"):
        run({"job": "knobs", "knobs": knobs, "constraints": "a + b <= 1"} | measuring)


def test_the_report_s_best_configuration_reads_back_as_it_was_tuned(run):
    knobs = {"rate": ["1e3", "2e3"], "mode": ["no", "010"], "size": [1e-5]}
    measuring = {"benchmark": "echo 1", "metrics": {"cost": {"pattern": "(.+)"}}}
    result = run({"job": "knobs", "knobs": knobs, "trials": 2} | measuring)
    (code,) = best_configuration(result)
    assert parse_yaml(code.text, "the report").value == {"rate": "1e3", "mode": "no", "size": 1e-5}
