import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from manyarms.cli import app
from tests.support import ROOT, command


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_help_imports_neither_torch_nor_ray():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "manyarms", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "resume" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "ray", "numpy"}


def test_every_example_passes_check_once_copied():
    copies = invoke("examples", "mine").stdout.split()
    assert {Path(copy).name for copy in copies} >= {"bandit.yaml", "fedex.yaml"}
    for copy in filter(lambda name: name.endswith(".yaml"), copies):
        checked = invoke("check", copy)
        assert checked.exit_code == 0, checked.output
        assert "seed" in yaml.safe_load(checked.stdout)
    assert not Path("runs").exists()


def test_examples_never_replace_an_edited_file():
    invoke("examples", "mine")
    Path("mine/bandit.yaml").write_text("edited")
    assert invoke("examples", "mine").exit_code == 2
    assert Path("mine/bandit.yaml").read_text() == "edited"


def test_a_run_ends_with_a_summary_and_the_report_can_be_rebuilt():
    done = invoke("run", ROOT / "experiments/bandit.yaml", "--set", "steps=100", "--out", "out")
    report = Path("out/report.html").resolve()
    assert "random policy" in done.stdout
    assert done.stdout.endswith(f"{report}\n")
    assert "100/100 steps" in done.stderr
    page = report.read_bytes()
    report.unlink()
    assert invoke("report", "out").exit_code == 0
    assert report.read_bytes() == page


def test_json_is_all_of_standard_output_whatever_the_environment_prints():
    Path("chatty.py").write_text(
        "import os\nfrom manyarms.envs import LinearBanditEnv\n"
        "def make():\n    print('hello'); os.write(1, b'from C\\n')\n    return LinearBanditEnv()\n"
    )
    Path("e.yaml").write_text("job: bandit\ndata: {env: 'chatty:make'}\nsteps: 20\n")
    done = command("run", "e.yaml", "--json", "--out", "out")
    assert json.loads(done.stdout) == json.loads(Path("out/result.json").read_text())
    assert "from C" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "nothing.yaml"], "nothing.yaml: cannot be read"),
        (["run", ROOT / "experiments/bandit.yaml", "--set", "policy.alhpa=1"], "Did you mean alpha?"),
        (
            ["run", ROOT / "experiments/fedex.yaml", "--address", "nonsense", "--out", "out"],
            "not a Ray address",
        ),
        (["resume", "."], "not a run folder"),
        (["report", "nowhere"], "not a run folder"),
    ],
)
def test_bad_input_exits_2_with_one_line_and_leaves_nothing(arguments, message):
    done = invoke(*arguments)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert not list(Path().iterdir())


def test_an_error_in_the_users_code_exits_1_with_its_traceback():
    Path("broken.py").write_text(
        "from manyarms.envs import LinearBanditEnv\n"
        "class Env(LinearBanditEnv):\n    def step(self, a): 1 / 0\n"
    )
    Path("e.yaml").write_text("job: bandit\ndata: {env: 'broken:Env'}\n")
    done = invoke("run", "e.yaml")
    assert done.exit_code == 1
    assert 'broken.py", line 3' in done.stderr


def test_the_version_is_the_distributions():
    assert invoke("--version").stdout == f"manyarms {importlib.metadata.version('manyarms')}\n"


@pytest.mark.parametrize(
    ("before", "after", "levels"), [([], [], set()), (["-v"], [], {"INFO"}), ([], ["-vv"], {"INFO", "DEBUG"})]
)
def test_verbose_logs_on_standard_error(before, after, levels):
    arguments = [*before, "run", ROOT / "experiments/bandit.yaml", "--set", "steps=10", "--json", *after]
    done = subprocess.run([sys.executable, "-m", "manyarms", *arguments], capture_output=True, text=True)
    assert json.loads(done.stdout)["job"] == "bandit"
    assert set(re.findall(r"(\w+) manyarms\.", done.stderr)) == levels


@pytest.mark.parametrize(
    ("example", "size", "unused"),
    [("bandit", "steps=20", {"torch", "ray", "sklearn"}), ("knobs", "trials=3", {"torch", "ray", "numba"})],
)
def test_a_run_imports_only_what_it_uses(example, size, unused):
    arguments = ["run", ROOT / f"experiments/{example}.yaml", "--set", size]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "manyarms", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert not {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()} & unused
