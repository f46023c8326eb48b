import subprocess

import psutil

from manyarms.runtime.watchdog import ending_with_us, group_ending_with_us, marked_ending_with_us
from tests.support import wait_until


def test_a_process_ends_with_the_block_and_a_group_outlives_it():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as sleeper:
        with group_ending_with_us(sleeper.pid):
            pass
        assert sleeper.poll() is None
        with ending_with_us([psutil.Process(sleeper.pid)]):
            assert sleeper.poll() is None
        assert sleeper.wait(10) == -9


def test_only_processes_with_the_very_argument_end_with_the_block(tmp_path):
    def start(argument):
        return subprocess.Popen(["sh", "-c", "read line", argument], stdin=subprocess.PIPE)

    mark = f"--name={tmp_path}/a b"
    with start(f"{mark}.1") as other:
        with marked_ending_with_us(mark):
            marked = start(mark)
            wait_until(lambda: mark in psutil.Process(marked.pid).cmdline(), "it to start")
        with marked:
            assert marked.wait(10) == -9
        assert other.poll() is None
