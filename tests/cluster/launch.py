"""Ray's launcher, for real, with the commands of docs/cluster.md. `make test-cluster` runs this file.

The tests share one cluster and run in order. The comparisons come after `ray down`, to fill the minute that
the worker takes to notice.
"""

import json
import shutil
from dataclasses import dataclass

import pytest

from tests.cluster.machines import ADDRESSES, HOME, PATIENCE, ROOT, Machine, missing, network
from tests.cluster.study import write_study
from tests.support import folder_of, reproducible, rows_written, wait_until

CONFIG = "cluster/local.yaml"
SUBMIT = f"ray submit {CONFIG} cluster/submit.py --"
JOB = "ray job submit --address http://localhost:8265 --working-dir study --"
FETCH = f"ray rsync-down {CONFIG} manyarms-runs/ runs/"
RATES = "--set 'space.lr=[0.2, 0.4]'"
BOTH = ["head", "worker"]


@dataclass
class Cluster:
    laptop: Machine
    head: Machine
    worker: Machine

    @property
    def checkout(self):
        return self.laptop.home / "checkout"

    def type(self, command, *, check=True):
        """Give a command on the laptop, in the root of its checkout."""
        return self.laptop.run(f"cd checkout; {command}", check=check)

    def start(self, command, log):
        with log.open("w") as file:
            return self.laptop.start(f"cd checkout; {command}", file)

    def finish(self, command, name):
        """Give a command that must complete the run `name`, and bring its result back to the laptop."""
        assert "manyarms exit status: 0 (done)" in self.type(command).stdout
        self.type(FETCH)
        folder = self.checkout / "runs" / name
        result = json.loads((folder / "result.json").read_text())
        assert result["timing"]["folder"] == f"{HOME}/manyarms-runs/{name}"
        assert (folder / "report.html").is_file()
        result["timing"]["folder"] = str(folder)
        return result


def copy_checkout(target):
    for name in ("cluster", "experiments", "models", "platform"):
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "constraints.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, target)
    text = (target / CONFIG).read_text()
    for blank, value in {
        "YOUR_HEAD_IP": ADDRESSES["head"],
        "YOUR_WORKER_IP": ADDRESSES["worker"],
        "YOUR_USER": "root",
        "YOUR_KEY_FILE": f"{HOME}/.ssh/key",
    }.items():
        text = text.replace(blank, value)
    (target / CONFIG).write_text(text)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if lacks := missing():
        pytest.exit("The cluster test cannot run. It lacks:\n  " + "\n  ".join(lacks), returncode=1)
    with network(tmp_path_factory.mktemp("machines")) as machines:
        cluster = Cluster(**machines)
        copy_checkout(cluster.checkout)
        write_study(cluster.checkout / "study")
        cluster.type(f"ray up --yes {CONFIG}")
        cluster.type(f"ray rsync-up {CONFIG} study/ study/")
        yield cluster


@pytest.fixture(scope="module")
def bandit(cluster):
    """Submitted straight after `ray up`, while the worker is still being set up."""
    return cluster.finish(f"{SUBMIT} run study/bandit.yaml --nodes 2", "bandit")


@pytest.fixture(scope="module")
def bare_worker(cluster):
    """A worker with only the dependencies, so that whatever else it uses must have come through Ray."""
    worker = cluster.worker
    wait_until(lambda: "raylet" in worker.programs(), f"the worker; see {cluster.head.tmp}/ray", PATIENCE)
    worker.run("python -m pip uninstall --yes manyarms && rm -r manyarms-source")
    assert "No module named 'manyarms'" in worker.run("python -c 'import manyarms'", check=False).stdout
    for path in ("study", cluster.head.home, cluster.checkout, ROOT / "platform"):
        assert worker.run(f"test -e '{path}'", check=False).returncode == 1, path


@pytest.fixture(scope="module")
def fedex(cluster, bare_worker):
    return cluster.finish(f"{SUBMIT} run study/fedex.yaml {RATES} --out first --nodes 2", "first")


@pytest.fixture(scope="module")
def grid(cluster, bare_worker):
    return cluster.finish(f"{SUBMIT} run study/grid.yaml --nodes 2", "grid")


@pytest.fixture(scope="module")
def tunnel(cluster):
    log = cluster.laptop.tmp / "tunnel.log"
    forwarding = cluster.start(f"ray dashboard {CONFIG}", log)

    def is_open():
        assert forwarding.poll() is None, log.read_text()
        return ":8265" in cluster.laptop.run("ss -ltn").stdout

    wait_until(is_open, "the tunnel", PATIENCE)


def outside_timing(result):
    return {key: value for key, value in result.items() if key != "timing"}


def test_a_bandit_learns_on_both_nodes(bandit):
    assert bandit["timing"]["hosts"] == BOTH
    assert bandit["mean_reward"] > 0.6  # a guess gets a third


@pytest.mark.usefixtures("bandit")
def test_ray_up_installs_manyarms_on_both_nodes(cluster):
    for node in (cluster.head, cluster.worker):
        where = node.run("python -c 'import manyarms; print(manyarms.__file__)'").stdout
        assert where.startswith(f"{HOME}/manyarms-venv/")


def test_fedex_takes_the_users_model_and_table_to_the_worker(fedex):
    assert fedex["timing"]["hosts"] == BOTH
    assert fedex["best_config"]["lr"] in (0.2, 0.4)
    assert fedex["test_accuracy"] > 0.8


def test_a_grid_runs_on_both_nodes_and_its_folders_come_home(grid):
    assert grid["timing"]["hosts"] == BOTH
    assert [trial["status"] for trial in grid["trials"]] == ["finished"] * 4
    assert len(list(folder_of(grid).glob("trials/*/model.safetensors"))) == 4


def test_bad_input_shows_its_own_exit_status(cluster):
    done = cluster.type(f"{SUBMIT} run study/bandit.yaml --out typo --set policy.alhpa=1", check=False)
    assert done.returncode == 1
    assert "Did you mean alpha?" in done.stdout
    assert "manyarms exit status: 2 (bad input)" in done.stdout


@pytest.mark.usefixtures("tunnel")
@pytest.mark.parametrize(
    ("client", "answer"),
    [
        # A client that merely lacks the token gives up by itself. This one asks, and the head answers 401.
        ("RAY_AUTH_MODE=disabled", "has no token"),
        ("RAY_AUTH_TOKEN=of-another-cluster", "Forbidden"),
    ],
)
def test_the_head_refuses_a_job_without_its_token(cluster, client, answer):
    done = cluster.type(f"{client} {JOB} manyarms-submit run bandit.yaml --out refused", check=False)
    assert done.returncode != 0
    assert "AuthenticationError" in done.stdout, done.stdout
    assert answer in done.stdout, done.stdout
    assert not (cluster.head.home / "manyarms-runs" / "refused").exists()


@pytest.mark.usefixtures("tunnel")
def test_a_killed_job_resumes_to_the_result_of_an_unbroken_run(cluster, fedex):
    folder = cluster.head.home / "manyarms-runs" / "job"
    log = cluster.laptop.tmp / "job.log"
    run = f"manyarms-submit run fedex.yaml --out job {RATES} --set checkpoint_seconds=0"
    job = cluster.start(f"{JOB} {run}", log)
    wait_until(lambda: rows_written(folder) >= 2 or job.poll() is not None, "two rounds", PATIENCE)
    assert job.poll() is None, log.read_text()
    cluster.head.kill("manyarms-venv/bin/manyarms-submit")
    assert job.wait(PATIENCE) == 1
    assert not (folder / "result.json").exists()

    result = cluster.finish(f"{JOB} manyarms-submit resume job", "job")
    assert result["timing"]["hosts"] == BOTH
    assert reproducible(result) == reproducible(fedex)


def test_ray_down_ends_ray_on_the_head(cluster):
    assert {"gcs_server", "raylet"} <= cluster.head.programs()
    assert "raylet" in cluster.worker.programs()
    cluster.type(f"ray down --yes {CONFIG}")
    assert not {"gcs_server", "raylet"} & cluster.head.programs()


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize(("name", "overrides"), [("bandit", {}), ("fedex", {"space.lr": [0.2, 0.4]})])
def test_a_run_equals_the_same_on_one_machine(request, run, tmp_path, name, overrides):
    here = run(write_study(tmp_path / "study") / f"{name}.yaml", overrides)
    assert reproducible(request.getfixturevalue(name)) == reproducible(here)


@pytest.mark.usefixtures("ray_cluster")
def test_a_grid_equals_the_same_on_one_machine(grid, run, tmp_path):
    assert outside_timing(grid) == outside_timing(run(write_study(tmp_path / "study") / "grid.yaml"))


def test_the_workers_ray_ends_after_the_heads(cluster):
    wait_until(lambda: "raylet" not in cluster.worker.programs(), "the worker's Ray to end", PATIENCE)
