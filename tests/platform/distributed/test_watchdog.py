import subprocess
import uuid

import psutil
import pytest
import ray

from manyarms.distributed import connection
from manyarms.distributed.watchdog import group_ending_with_us, session_ending_with_us
from tests.support import wait_until


def test_a_group_outlives_the_block():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as sleeper:
        with group_ending_with_us(sleeper.pid):
            pass
        assert sleeper.poll() is None
        sleeper.kill()


@pytest.mark.parametrize("form", ["--session-name={}", "--log-dir=/tmp/ray/{}/logs"])
def test_only_processes_with_the_very_argument_end_with_the_block(tmp_path, form):
    def start(argument):
        return subprocess.Popen(["sh", "-c", "read line", argument], stdin=subprocess.PIPE)

    mark = form.format(f"{tmp_path}/a b")
    with start(f"{mark}.1") as other:
        with session_ending_with_us(f"{tmp_path}/a b"):
            marked = start(mark)
            wait_until(lambda: mark in psutil.Process(marked.pid).cmdline(), "it to start")
        with marked:
            assert marked.wait(10) == -9
        assert other.poll() is None


@pytest.mark.parametrize(
    ("title", "is_ours", "ends"),
    [("ray::Agent", True, True), ("ray::Agent", False, False), ("less", True, False)],
)
def test_a_retitled_process_is_known_by_its_log(tmp_path, title, is_ours, ends):
    session = f"session_{uuid.uuid4().hex}"
    folder = tmp_path / (session if is_ours else f"{session}1")
    folder.mkdir()
    with (
        (folder / "agent.log").open("w") as log,
        subprocess.Popen(
            [title, "-c", "read line"], executable="sh", stdin=subprocess.PIPE, stdout=log
        ) as agent,
        session_ending_with_us(session),
    ):
        wait_until(lambda: title in psutil.Process(agent.pid).cmdline(), "it to start")
    assert (agent.returncode == -9) == ends


def test_a_worker_ends_although_its_ray_never_finished_starting(monkeypatch):
    workers = []

    def start_halfway(_cpus):
        argument = f"--session-name={ray._private.parameter.RayParams().session_name}"
        workers.append(subprocess.Popen(["sh", "-c", "read line", argument], stdin=subprocess.PIPE))
        wait_until(lambda: argument in psutil.Process(workers[0].pid).cmdline(), "it to start")
        raise KeyboardInterrupt

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "shutdown", lambda **_: None)  # other tests share a Ray
    monkeypatch.setattr(connection, "_start", start_halfway)
    with pytest.raises(KeyboardInterrupt), connection.connected("local", 1):
        pass
    with workers[0] as worker:
        assert worker.wait(10) == -9
