import csv
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import ray
from ray.air.execution.resources import PlacementGroupResourceManager, ResourceRequest
from ray.util import placement_group, remove_placement_group

import manyarms
from benchmarks.fedex_search import winner
from manyarms import InputError, RunError
from manyarms.core.source import Source
from manyarms.core.threads import limited_threads
from manyarms.distributed import placement
from manyarms.tune import capacity, runner
from manyarms.tune.leaderboard import status_of, trial_folder
from tests.support import DIGITS, FEDEX, FEDEX_SEARCH, contents, reproducible, rows_of

ENV = """
import os, pathlib, gymnasium, numpy as np

class Paying(gymnasium.Env):
    '''It pays `pay` whatever is played, and notes each process that plays it.'''
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, pay, folder):
        self.pay, self.folder = pay, pathlib.Path(folder)

    def reset(self, *, seed=None, options=None):
        return np.ones(1), {}

    def step(self, arm):
        if self.pay < 0 and not (self.folder / "mended").exists():
            raise KeyError("<b>my own bug")
        (self.folder / f"{self.pay}-{os.getpid()}.played").touch()
        return np.ones(1), self.pay, True, False, {}
"""
BONUS = """
class Lucky(Paying):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.luck = np.random.default_rng(seed).uniform(0, 1000)
        return super().reset()

    def step(self, arm):
        observation, pay, *rest = super().step(arm)
        return observation, pay + self.luck, *rest
"""


def reserved_cpus():
    """How many stay in use, though Ray is given time to free them."""
    deadline = time.monotonic() + 30
    while True:
        reserved = ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)
        if not reserved or time.monotonic() > deadline:
            return reserved
        time.sleep(0.05)


@pytest.fixture(autouse=True)
def _every_cpu_comes_back(ray_cluster):
    assert reserved_cpus() == 0, "this test would wait for ever on what an earlier one lost"
    yield
    assert reserved_cpus() == 0


def paying(pays, **tune_block):
    Path("paying.py").write_text(ENV)
    options = {"pay": {"grid_search": list(pays)}, "folder": str(Path.cwd())}
    data = {"env": "paying:Paying", "options": options}
    return {"job": "bandit", "data": data, "steps": 18, "tune": tune_block}


def steps_by_pay(result):
    return {
        t["varied"]["data.options.pay"]: (t["result"] or {}).get("step") or t["status"]
        for t in result["trials"]
    }


def test_each_trial_gives_the_result_of_its_settings_alone_and_actors_are_reused(run):
    grid = {"seed": {"grid_search": [0, 1]}, "policy.alpha": {"grid_search": [0.25, 30]}}
    result = run(DIGITS | {"policy": {"kind": "thompson"}}, grid)
    for trial in result["trials"]:
        stored = json.loads(Path("run-0/trials", trial["name"], "result.json").read_text())
        assert reproducible(stored) == reproducible(run(trial["config"]))
        assert trial["result"] == reproducible(stored)[0]
    assert [group["varied"] for group in result["groups"]] == [{"policy.alpha": 0.25}, {"policy.alpha": 30}]
    with Path("run-0/leaderboard.csv").open(encoding="utf-8-sig") as file:
        first = next(csv.DictReader(file))
    assert float(first["mean_reward"]) == max(trial["result"]["mean_reward"] for trial in result["trials"])
    assert first["trial"] == f"trials/{result['best']['name']}"
    assert manyarms.load(Path("run-0", first["trial"], "policy.safetensors")).features == 65


def test_a_failed_trial_is_recorded_and_the_rest_go_on_in_the_same_actors(run):
    with mock.patch.object(capacity, "remove_placement_group", wraps=remove_placement_group) as guarded:
        result = run(paying([1, -1, 2, 3], concurrency=1))
    assert guarded.called
    assert [trial["status"] for trial in result["trials"]].count("finished") == 3
    assert result["trials"][1]["error"] == "KeyError: '<b>my own bug'"
    assert 'paying.py", line' in Path("run-0/trials/0002/error.txt").read_text()
    assert len({path.stem.partition("-")[2] for path in Path().glob("*.played")}) == 1
    page = manyarms.report("run-0").read_text()
    assert "&lt;b&gt;my own bug" in page


@pytest.mark.slow
def test_a_grid_with_no_survivor_fails(run):
    with pytest.raises(RunError, match="(?s)No trial finished.*my own bug"):
        run(paying([-1]))


def interrupted(experiment, after):
    """Run into `out`, with Ctrl-C once so many trials have ended."""
    end = runner._Watcher._end

    def ending(watcher, *args):
        end(watcher, *args)
        if len(watcher.ended) >= after and not watcher.interrupted.is_set():
            os.kill(os.getpid(), signal.SIGINT)

    with mock.patch.object(runner._Watcher, "_end", ending), pytest.raises(KeyboardInterrupt):
        manyarms.run(experiment, out="out", progress=False)


def test_resume_repeats_no_finished_trial_retries_a_failed_one_and_refuses_another_grid():
    interrupted(paying([1, -2, 4, 5], concurrency=1), after=2)
    assert Path("out/trials/0002/error.txt").exists()
    Path("mended").touch()
    assert not Path("out/trials/0004/result.json").exists()
    assert "unfinished" in manyarms.report("out").read_text()
    before = contents("out/trials/0001")
    for played in Path().glob("*.played"):
        played.unlink()

    file = Path("out/experiment.yaml")
    original = file.read_text()
    file.write_text(original.replace("4, 5]", "4, 6]"))
    with pytest.raises(InputError, match="trial 0004's data.options"):
        manyarms.resume("out", progress=False)
    file.write_text(original)

    result = manyarms.resume("out", progress=False)
    assert [trial["result"]["mean_reward"] for trial in result["trials"]] == [1, -2, 4, 5]
    assert contents("out/trials/0001") == before
    assert not list(Path().glob("1-*.played"))


@pytest.mark.slow
def test_successive_halving_keeps_the_best_third_even_over_a_resume():
    interrupted(paying([5, 1, 9, -1, 7, 2, 8, 3, 4], scheduler="sha", concurrency=1), after=4)
    reached = steps_by_pay(manyarms.resume("out", progress=False))
    assert reached == {9: "finished", 8: 6, 7: 6, -1: "failed"} | dict.fromkeys([1, 2, 3, 4, 5], 2)


@pytest.mark.slow
def test_asha_stops_those_that_fall_behind(run):
    result = run(paying([1, 9, 2, 3], scheduler="asha", concurrency=1))
    assert steps_by_pay(result) == {1: "finished", 9: "finished", 2: 2, 3: 2}


@pytest.mark.slow
@pytest.mark.parametrize(("scheduler", "concurrency"), [("asha", 1), ("sha", None)])
def test_a_configurations_seeds_are_stopped_or_kept_together_even_over_a_resume(scheduler, concurrency):
    # The seeds' luck outweighs any difference between the configurations.
    experiment = paying([3, 1, 2], scheduler=scheduler, concurrency=concurrency, rungs=1)
    Path("paying.py").write_text(ENV + BONUS)
    experiment["data"]["env"] = "paying:Lucky"
    interrupted(experiment | {"seed": {"grid_search": [0, 1]}}, after=3)
    result = manyarms.resume("out", progress=False)
    best = [t["result"]["mean_reward"] for t in result["trials"] if t["status"] == "finished"]
    assert max(best) - min(best) > 2
    assert sorted((t["varied"]["data.options.pay"], t["status"]) for t in result["trials"]) == [
        *[(1, "stopped")] * 2,
        *[(2, "stopped")] * 2,
        *[(3, "finished")] * 2,
    ]


@pytest.mark.slow
def test_a_fedex_grid_reserves_its_actors_on_two_cores(run):
    result = run(FEDEX | {"workers": 2, "rounds": 2}, {"seed": {"grid_search": [0, 1]}})
    alone = run(result["trials"][1]["config"], {"workers": 0})
    assert result["trials"][1]["result"]["test_loss"] == pytest.approx(alone["test_loss"], rel=1e-5)


@pytest.mark.slow
def test_the_outer_search_spends_its_budget_and_picks_what_plain_halving_does(run):
    search = FEDEX_SEARCH | {
        "evaluation": {"finetune": True},
        "tune": FEDEX_SEARCH["tune"] | {"concurrency": 1},
    }
    result = run(search)
    assert sorted(t["result"].get("round") or t["result"]["rounds"] for t in result["trials"]) == [3, 3, 5, 8]
    with limited_threads(1):
        expected = winner(Source.of(search))
    assert expected["updates"] == (3 + 3 + 5 + 8) * 4  # of all trials, with four clients a round
    del expected["timing"], result["best"]["result"]["data_digest"]
    assert result["best"]["result"] == expected | {"job": "fedex", "updates": 8 * 4}


def test_requests_withdrawn_as_soon_as_made_lose_no_cpu():
    manager = PlacementGroupResourceManager()
    request = ResourceRequest([{"CPU": 0.01}])
    with capacity.careful_removal():
        for _ in range(200):
            manager.request_resources(request)
            manager.cancel_resource_request(request)
    assert reserved_cpus() == 0


@pytest.mark.slow
def test_a_grid_says_that_it_waits_for_a_busy_cluster_and_then_runs(run):
    others = placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert others.wait(30)
    with (
        mock.patch.object(placement, "_SECONDS_BEFORE_NOTICE", 1),
        mock.patch.object(placement, "warnings") as warnings,
        ThreadPoolExecutor() as beside,
    ):
        warned = threading.Event()
        warnings.warn.side_effect = lambda *_, **__: warned.set()
        beside.submit(lambda: (warned.wait(60), remove_placement_group(others)))
        assert steps_by_pay(run(paying([1]))) == {1: "finished"}
    assert warnings.warn.call_args.args[0].startswith("Waiting for Ray to start a trial")


@pytest.mark.slow
def test_a_grid_whose_nodes_are_gone_ends_and_stays_unfinished(run):
    others = placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    assert others.wait(30)
    try:
        with (
            mock.patch.object(capacity, "has_room", return_value=False),
            pytest.raises(RunError, match="Nodes were lost, and a trial's 1 worker"),
        ):
            run(paying([1]))
    finally:
        remove_placement_group(others)
    assert status_of(trial_folder(Path("run-0"), "0001")) == "unfinished"


def test_a_grid_that_can_never_fit_fails_at_once(run):
    with pytest.raises(InputError, match="9999 worker.* do not fit"):
        run(FEDEX, {"workers": {"grid_search": [1, 9999]}})
    assert not Path("run-0").exists()


@pytest.mark.slow
def test_the_bandit_engine_chooses_trials_from_earlier_results_even_over_a_resume():
    experiment = paying([], search="bandit", samples=9, concurrency=1)
    experiment["data"]["options"]["pay"] = {"randint": [0, 100]}
    interrupted(experiment, after=5)
    manyarms.report("out")  # which gives each trial its page
    first = contents("out/trials/0001")
    pays = [trial["result"]["mean_reward"] for trial in manyarms.resume("out", progress=False)["trials"]]
    assert len(set(pays)) == 9
    assert sum(pay >= 85 for pay in pays[3:]) >= 3
    assert contents("out/trials/0001") == first


def test_independent_knob_trials_run_as_ray_tasks(run):
    Path("costs.py").write_text(
        "import os\ncost = lambda c: os._exit(1) if c['x'] == 2 else {'x': -c['x'], 'pid': os.getpid()}"
    )
    metrics = {"x": {}, "pid": {"weight": 0}}
    experiment = {
        "job": "knobs",
        "knobs": {"x": {"range": [1, 5]}},
        "objective": "costs:cost",
        "metrics": metrics,
    }
    result = run(experiment, {"independent": True, "trials": 9})
    assert (result["best_config"], result["failed_trials"]) == ({"x": 5}, 1)
    assert result["best_readings"]["pid"] != os.getpid()
    assert [len(row["trials"]) for row in rows_of(result)] == [1, 2, 2, 2, 2]


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_stops_the_grid_and_fails_no_trial():
    def prepare_and_block(trial, folder, prepare=runner._prepare_folder):
        prepare(trial, folder)
        (folder.path / "metrics.jsonl").mkdir()

    with (
        mock.patch.object(runner, "_prepare_folder", prepare_and_block),
        pytest.raises(RunError, match="metrics.jsonl: cannot be written"),
    ):
        manyarms.run(paying([1]), out="out", progress=False)
    next(Path("out").glob("trials/*/metrics.jsonl")).rmdir()
    assert not list(Path("out").rglob("error*"))
    assert steps_by_pay(manyarms.resume("out", progress=False)) == {1: "finished"}


def test_trials_run_in_the_driver_s_present_folder(run, monkeypatch):
    Path("later").mkdir()
    monkeypatch.chdir("later")
    Path("cost.txt").write_text("7")
    Path("reading.py").write_text("def cost(config):\n    return float(open('cost.txt').read())\n")
    experiment = {"job": "knobs", "trials": 2, "knobs": {"size": [0, 1]}, "objective": "reading:cost"}
    grid = run(experiment | {"seed": {"grid_search": [0]}})
    assert grid["trials"][0]["result"]["baseline_value"] == 7
