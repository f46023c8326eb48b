import subprocess

import psutil

from manyarms.runtime.watchdog import ending_with_us, group_ending_with_us


def test_a_process_ends_with_the_block_and_a_group_outlives_it():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as sleeper:
        with group_ending_with_us(sleeper.pid):
            pass
        assert sleeper.poll() is None
        with ending_with_us([psutil.Process(sleeper.pid)]):
            assert sleeper.poll() is None
        assert sleeper.wait(10) == -9
