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
from manual import site
from manyarms.api import copy_examples
from tests.manual.pages import blocks, pages_with
from tests.platform.bandits.live.support import query
from tests.postgres import running_postgres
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


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_code(page):
    save_named_files(page)
    Path("page.py").write_text("\n".join(blocks(page, "python")))
    succeeds(sys.executable, "page.py")


@pytest.mark.parametrize("page", sorted({*pages_with("sh")} - {"cluster", "replicas", "serving"}))
def test_the_commands(page):
    save_named_files(page)
    for line in "".join(blocks(page, "sh")).splitlines():
        if not line.startswith("make "):  # CI runs `make test`, and the next test the demo
            succeeds("sh", "-c", line)


def run_on_free_ports(page):
    script = "".join(blocks(page, "sh"))
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        script = script.replace("8080", str(first.getsockname()[1]))
        script = script.replace("8081", str(second.getsockname()[1]))
    succeeds("bash", "-ec", f"trap 'kill $(jobs -p) || true' EXIT\n{script}")


def test_the_service():
    run_on_free_ports("serving")
    with manyarms.LiveBandit("shop.sqlite") as live:
        assert (live.status().rewarded, live.snapshot().learnt) == (1, 1)


def test_from_one_process_on_sqlite_to_two_replicas_on_postgresql(monkeypatch):
    with running_postgres() as postgres:
        monkeypatch.setenv("STORE", postgres.address)
        run_on_free_ports("replicas")
        rows = query("SELECT event, value FROM decisions JOIN rewards ON id = decision", postgres.address)
        with manyarms.LiveBandit(postgres.address) as live:
            assert (sorted(rows), live.snapshot().learnt) == ([("after", 1), ("before", 1)], 2)


def test_the_site_is_searched_from_the_disk_and_shows_its_examples_as_code(browser):
    site.build()
    requests = []
    browser.on("request", lambda request: requests.append(request.url))
    browser.goto((ROOT / "site" / "api.html").as_uri())
    assert browser.locator("code:has-text('>>>')").count() >= 30
    assert browser.locator("article blockquote").count() == 0  # what Markdown makes of a bare >>>
    browser.get_by_role("button", name="Search").first.click()
    browser.keyboard.type("PgBouncer")
    browser.locator("a[href*='replicas.html']:has-text('PgBouncer')").first.wait_for()
    assert [url for url in requests if not url.startswith(("file:", "blob:", "data:"))] == []


def test_the_demo():
    Path("experiments").symlink_to(ROOT / "experiments")
    Path(".venv").symlink_to(Path(sys.executable).parents[1])
    succeeds("make", "--file", ROOT / "Makefile", "--assume-old", "setup", "demo")
    assert len(list(Path("runs").glob("*/report.html"))) == 3
