"""Runs the manual's code and commands as a reader would.

A page's blocks run in order, in a folder that holds the examples.
`tests/cluster/launch.py` runs those of the cluster's page.
"""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import manyarms
from manyarms.api import copy_examples
from tests.manual.pages import blocks, pages_with
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _among_the_examples(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    copy_examples(".")


def succeeds(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-3000:]


def save_named_files(page):
    for block in blocks(page, "yaml") + blocks(page, "python"):
        if named := re.match(r"# (\w+\.(?:yaml|py))\b", block):
            Path(named[1]).write_text(block)


@pytest.mark.parametrize("page", [page for page in pages_with("python") if page != "serving"])
def test_the_code(page):
    save_named_files(page)
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    succeeds(sys.executable, "page.py")


@pytest.mark.parametrize("page", [page for page in pages_with("sh") if page not in ("cluster", "serving")])
def test_the_commands(page):
    save_named_files(page)
    for line in "".join(blocks(page, "sh")).splitlines():
        if not line.startswith("make "):  # CI runs `make test`, and the next test the demo
            succeeds("sh", "-c", line)


def test_the_service_from_its_start_to_a_better_model():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    save_named_files("serving")
    Path("visitors.py").write_text(Path("visitors.py").read_text().replace("8080", port))
    script = "".join(blocks("serving", "sh")).replace("8080", port)
    succeeds("sh", "-ec", f"trap 'kill $! || true' EXIT\n{script}")
    with manyarms.LiveBandit("shop.sqlite") as live:
        assert (live.snapshot().epsilon, live.snapshot().learnt) == (0.05, 1501)
        assert live.status().lift.low > 0


def test_the_demo():
    Path("experiments").symlink_to(ROOT / "experiments")
    Path(".venv").symlink_to(Path(sys.executable).parents[1])
    succeeds("make", "--file", ROOT / "Makefile", "--assume-old", "setup", "demo")
    assert len(list(Path("runs").glob("*/report.html"))) == 3
