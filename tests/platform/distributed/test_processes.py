"""The real command, with real signals and a Ray of its own."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from manyarms.core.yaml_files import dump_yaml
from tests.support import COMMAND, FEDEX, alive, command, reproducible, rows_written, wait_until

MODEL = """
import os, time, torch

class Slow(torch.nn.Linear):
    def forward(self, x):
        print("a chatty model")
        time.sleep(0.005)
        return super().forward(x)

def build(features, outputs):
    assert os.environ["http_proxy"] == "http://127.0.0.1:3128", "the user's own proxy was lost"
    return Slow(features, outputs)
"""


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *arguments], text=True, start_new_session=True, **pipes, **options)


def family_after(process, rows):
    wait_until(lambda: rows_written("out") >= rows or process.poll() is not None, f"{rows} rows")
    assert process.poll() is None, process.communicate()
    return psutil.Process(process.pid).children(recursive=True)


@pytest.mark.slow
def test_fedex_survives_kill_9_and_ctrl_c_and_leaves_no_process(monkeypatch, run):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:3128")
    Path("slow.py").write_text(MODEL)
    experiment = FEDEX | {
        "workers": 2,
        "rounds": 24,
        "model": {"factory": "slow:build"},
        "space": {"lr": [0.1, 1]},
    }
    Path("e.yaml").write_text(dump_yaml(experiment | {"checkpoint_seconds": 0.3}))

    killed = start("run", "e.yaml", "--out", "out")
    family = family_after(killed, 5)
    titles = [" ".join(process.cmdline()) for process in family if alive(process)]
    assert sum("ray::FedExClients" in title for title in titles) == 2
    assert sum("ray::FedExPolicy" in title for title in titles) == 1
    killed.kill()
    wait_until(lambda: not any(map(alive, family)), "Ray to follow its killed driver", seconds=45)
    killed.communicate()

    reached = rows_written("out")
    interrupted = start("resume", "out")
    family = family_after(interrupted, reached + 2)
    os.killpg(interrupted.pid, signal.SIGINT)  # as a terminal does
    _, errors = interrupted.communicate()
    assert interrupted.returncode == 130
    assert "Continue with: manyarms resume" in errors
    assert "Traceback" not in errors
    assert not [process.cmdline() for process in family if alive(process)]

    resumed = command("resume", "out", "--json")
    assert reproducible(json.loads(resumed.stdout)) == reproducible(run("e.yaml"))


@pytest.mark.slow
def test_workers_that_are_still_starting_end_with_a_killed_driver():
    script = (
        "from manyarms.distributed.actors import ActorPool\n"
        "from manyarms.distributed.connection import connected\n"
        "with connected('local', cpus=2):\n"
        "    pool = ActorPool(int, 4, {'num_cpus': 0.5}, 'Starting')\n"
        "    print(flush=True)\n"
        "    input()\n"
    )
    family = []

    def a_worker_starts():
        family[:] = driver.children(recursive=True)
        with suppress(psutil.NoSuchProcess):
            return any(
                process.name() != "raylet" and "default_worker.py" in " ".join(process.cmdline())
                for process in family
            )

    with psutil.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as driver:
        driver.stdout.readline()
        wait_until(a_worker_starts, "a worker to start")
        driver.kill()
    # Left to itself, it would try to connect for 30 seconds.
    wait_until(lambda: not any(map(alive, family)), "Ray to follow its killed driver", seconds=20)


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
@pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="needs a network namespace with only loopback",
)
def test_our_ray_is_quiet_and_keeps_to_loopback(monkeypatch):
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    Path("e.yaml").write_text("job: bandit\ndata: {builtin: digits}\nsteps: 50\nengine: rllib\nworkers: 1\n")
    trace = [
        "strace",
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto,sendmmsg",
        "-o",
        "trace",
    ]
    done = subprocess.run([*trace, *COMMAND, "run", "e.yaml"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert all(line.startswith("bandit: ") for line in done.stderr.splitlines()), done.stderr
    assert not Path("ray_results").exists()

    calls = [line for line in Path("trace").read_text().splitlines() if "sa_family=AF_INET" in line]
    addresses = {ipaddress.ip_address(line.split('"')[-2]): line for line in calls}
    assert addresses
    assert not [
        line for a, line in addresses.items() if not (getattr(a, "ipv4_mapped", None) or a).is_loopback
    ]
