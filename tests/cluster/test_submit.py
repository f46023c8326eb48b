"""The entry script, on runs that need no Ray."""

import json
import shlex
import signal

import pytest
import yaml

from cluster import submit
from tests.cluster.machines import missing
from tests.support import DIGITS, before_each_step, crash, rows_written

pytestmark = pytest.mark.filterwarnings("ignore:With workers")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The head's run folders. The working directory holds `digits.yaml`."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "digits.yaml").write_text(yaml.safe_dump(DIGITS))
    return tmp_path / "home" / "manyarms-runs"


def through_ray_submit(command):
    """One shell splits the command, `ray submit` joins it with spaces, and the head's splits it again."""
    return shlex.split(" ".join(shlex.split(command)))


@pytest.mark.parametrize(
    "assignment",
    ["space.lr=[0.1, 1]", "shift=[1, -2]", "seed={grid_search: [0, 1]}", "data.label=Best arm", "seed=1"],
)
@pytest.mark.parametrize("flag", ["--set ", "--set="])
def test_a_value_survives_the_loss_of_its_quotes(flag, assignment):
    options = submit.parse(through_ray_submit(f"run a.yaml {flag}'{assignment}' --set steps=5 --json"))
    assert (options.set, options.json) == ([assignment, "steps=5"], True)


@pytest.mark.parametrize(("variable", "address"), [("", "auto"), ("head:6379", "head:6379")])
def test_it_joins_the_cluster_that_it_runs_on(monkeypatch, variable, address):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    assert submit.manyarms_arguments(submit.parse(["resume", "a"]))[-2:] == ["--address", address]


def test_a_run_is_named_after_its_file_and_never_overwritten(runs, capsys):
    assert submit.main(["run", "digits.yaml", "--set", "steps=50", "--json"]) == 0
    printed = capsys.readouterr()
    first = (runs / "digits" / "result.json").read_text()
    assert json.loads(printed.out) == json.loads(first)
    assert json.loads(first)["steps"] == 50
    assert printed.err.endswith("manyarms exit status: 0 (done)\n")

    assert submit.main(["run", "digits.yaml"]) == 2
    assert "already holds something" in capsys.readouterr().err
    assert (runs / "digits" / "result.json").read_text() == first


def test_an_absolute_folder_is_used_as_given(runs, tmp_path):
    assert submit.main(["run", "digits.yaml", "--out", str(tmp_path / "volume")]) == 0
    assert (tmp_path / "volume" / "result.json").is_file()
    assert not runs.exists()


def test_resume_finds_a_run_by_its_name(runs):
    crash(DIGITS, runs / "broken")
    assert submit.main(["resume", "broken"]) == 0
    assert json.loads((runs / "broken" / "result.json").read_text())["steps"] == DIGITS["steps"]


def test_a_retried_command_starts_a_run_then_continues_it_but_never_another(runs, capsys):
    command = ["run", "digits.yaml", "--resume", "--set", "checkpoint_seconds=0"]
    with before_each_step(lambda _, taken: taken == 3 and signal.raise_signal(signal.SIGINT)):
        assert submit.main(command) == 130
    done = rows_written(runs / "digits")

    steps = []
    with before_each_step(lambda _, taken: steps.append(taken)):
        assert submit.main(command) == submit.main(command) == 0
    assert 0 < len(steps) == rows_written(runs / "digits") - done

    assert submit.main([*command, "--set", "seed=1"]) == 2
    assert "holds a run with another seed" in capsys.readouterr().err


def test_a_retried_command_passes_on_the_settings_that_may_change(runs):
    def stored():
        return yaml.safe_load((runs / "digits" / "experiment.yaml").read_text())

    command = ["run", "digits.yaml", "--resume"]
    with before_each_step(lambda _, taken: taken == 3 and signal.raise_signal(signal.SIGINT)):
        assert submit.main([*command, "--set", "gpus_per_worker=0"]) == 130
    expected = stored() | {"node_wait_seconds": 7200, "device": "cpu"}
    del expected["gpus_per_worker"]

    waits = set()
    with before_each_step(lambda run, _: waits.add(run.job.settings.node_wait_seconds)):
        assert submit.main([*command, "--set", "node_wait_seconds=7200", "--set", "device=cpu"]) == 0
    assert waits == {7200}
    assert submit.main(command) == 0  # a finished run keeps the settings that it ran with
    assert stored() == expected


@pytest.mark.usefixtures("runs")
@pytest.mark.parametrize("command", ["run absent.yaml", "resume absent", "run digits.yaml --ou", "walk"])
def test_bad_input_ends_with_its_exit_status(command, capsys):
    assert submit.main(command.split()) == 2
    assert capsys.readouterr().err.endswith("manyarms exit status: 2 (bad input)\n")


def test_the_launcher_test_names_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setattr("os.geteuid", lambda: 1000)
    lacks = missing(search_path=str(tmp_path))
    assert {"sshd", "rsync", "root"} <= {lack.partition(":")[0] for lack in lacks}
    assert "sshd: install Debian's openssh-server" in lacks
