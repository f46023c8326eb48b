"""Every example, run by a manyarms that `install.sh` put into a clean environment: `make test-install`."""

import json
import os
import subprocess
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from tests.platform.bandits.serving.support import ACTIONS, KEY, serving
from tests.support import ROOT, workbook

BIN = Path(os.environ["INSTALLED"], "bin")
EXAMPLES = sorted(path.stem for path in (ROOT / "experiments").glob("*.yaml"))
REDUCED = {
    "bandit": "steps=200",
    "bandit_auto": "steps=200",
    "bandit_grid": "steps=50 seed=0",
    "episodic": "steps=600",
    "episodic_bandit": "steps=200",
    "episodic_grid": "steps=600 seed=0",
    "evaluate": "",
    "evaluate_grid": "target.ridge=1",
    "fedex": "rounds=3",
    "fedex_auto": "rounds=3",
    "fedex_cnn": "rounds=2",
    "fedex_grid": "rounds=9 tune.samples=3",
    "fedex_personalised": "rounds=3",
    "fedex_scaffold": "rounds=3",
    "fedex_search": "rounds=6 tune.budget=12 tune.rungs=1",
    "knobs": "trials=5",
    "knobs_atune": "trials=4",
    "knobs_xz": "trials=5",
    "offline": "data.record.steps=500 epochs=1 updates_per_epoch=50",
    "offline_control": "data.record.steps=500 epochs=1 updates_per_epoch=50",
    "offline_grid": "data.record.steps=500 epochs=1 updates_per_epoch=50",
    "ranking": "steps=200",
}


def installed(program, *arguments):
    return subprocess.run([BIN / program, *arguments], capture_output=True, text=True, timeout=500)


@pytest.fixture(autouse=True)
def _examples(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    assert installed("manyarms", "examples", "mine").returncode == 0


def test_it_is_not_the_checkout_that_runs():
    found = installed(
        "python", "-c", "import manyarms, manyarms_models as m; print(*manyarms.__path__, *m.__path__)"
    )
    assert [Path(path).is_relative_to(BIN.parent) for path in found.stdout.split()] == [True, True]
    assert not BIN.is_relative_to(ROOT)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name):
    overrides = [f"--set={assignment}" for assignment in REDUCED[name].split()]
    done = installed("manyarms", "run", f"mine/{name}.yaml", *overrides, "--out", "out", "--json")
    assert done.returncode == 0, done.stderr
    trials = json.loads(done.stdout).get("groups") and json.loads(done.stdout)["trials"]
    assert all(trial["status"] != "failed" for trial in trials or ())
    assert 'class="chart"' in Path("out/report.html").read_text()


@pytest.mark.parametrize("script", ["fedex_own_loop", "routing"])
def test_an_example_script_runs(script):
    done = installed("python", f"mine/{script}.py")
    assert done.returncode == 0, done.stderr


def test_the_service_names_its_extra():
    done = installed("manyarms", "serve", "store.sqlite")
    assert done.returncode == 2
    assert "pip install 'manyarms[serve]'" in done.stderr


def test_the_service_runs_with_its_extra():
    def post(url, body):
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        with urlopen(Request(url, json.dumps(body).encode(), headers)) as answer:
            return answer.read()

    with serving(python=BIN.parent / "serve/bin/python") as (_, url):
        ranking = json.loads(post(f"{url}/rank", {"eventId": "e", "actions": ACTIONS}))
        post(f"{url}/events/e/reward", {"value": 1})
    assert sorted(action["id"] for action in ranking["ranking"]) == ["a", "b", "c"]


def test_a_missing_extra_names_its_command():
    Path("mine/t.xlsx").write_bytes(workbook(rows=[["x", "y"], [1, "a"], [2, "b"]]))
    done = installed("manyarms", "check", "mine/bandit.yaml", "--set", "data={table: t.xlsx, label: y}")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "pip install 'manyarms[xlsx]'" in done.stderr
