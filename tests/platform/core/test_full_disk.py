"""Runs on a real file system that fills up or turns read-only, mounted where no other process sees it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import manyarms
from manyarms import InputError, RunError
from manyarms.core.checkpoint import Checkpoint
from tests.support import DIGITS, ROOT, before_each_step, contents, crash, reproducible

DISK = Path("disk")
EXPERIMENT = DIGITS | {"steps": 400, "log_every": 2}


def fill():
    (DISK / "filler").write_bytes(bytes(os.statvfs(DISK).f_bavail * os.statvfs(DISK).f_frsize))


def a_disk_that_fills_up():
    unbroken = manyarms.run(EXPERIMENT, out="unbroken", progress=False)
    for culprit, seconds in (("state.safetensors", 0), ("metrics.jsonl", 1e6)):
        out = DISK / culprit.partition(".")[0]

        def at_step_three(run, taken):
            if taken == 3:
                run.checkpoint()
                fill()

        message = f"{culprit}: cannot be written: No space left on device. Make room"
        with before_each_step(at_step_three), pytest.raises(RunError, match=message) as error:
            manyarms.run(EXPERIMENT, out=out, overrides={"checkpoint_seconds": seconds}, progress=False)
        assert error.value.__notes__ == [f"Continue with: manyarms resume {out.resolve()}"]
        assert Checkpoint.read(out / "checkpoint/state.safetensors").metrics.size > 0
        assert not list(out.rglob("*.partial"))
        with pytest.raises(InputError, match="cannot be written: No space"):
            manyarms.run(EXPERIMENT, out=DISK / "new")
        assert not list((DISK / "new").iterdir())
        (DISK / "filler").unlink()
        assert reproducible(manyarms.resume(out, progress=False)) == reproducible(unbroken)


def a_disk_that_is_read_only():
    out = crash(EXPERIMENT, DISK / "crashed")
    before = contents(out)
    subprocess.run(["mount", "--bind", "--read-only", DISK, DISK], check=True)
    for action in (manyarms.resume, manyarms.report):
        with pytest.raises(RunError, match="cannot be written: Read-only file system"):
            action(out)
    with pytest.raises(InputError, match="Read-only file system. Choose another --out"):
        manyarms.run(EXPERIMENT, out=DISK / "other")
    with pytest.raises(OSError, match="b.safetensors: cannot be written: Read-only"):
        manyarms.save(manyarms.DiscreteBandit(2, 2), DISK / "b.safetensors")
    assert contents(out) == before


def test_a_full_or_read_only_disk_is_a_clear_error_and_the_run_can_go_on():
    DISK.mkdir()
    private = ["unshare", "--mount", *(["--map-root-user"] if os.getuid() else []), "sh", "-c"]
    mount = f"mount -t tmpfs -o size=8m none {DISK}"
    if sys.platform != "linux" or subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("this user cannot mount a private file system")
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [*private, f'{mount} && exec "$@"', "-", sys.executable, __file__]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr


if __name__ == "__main__":
    a_disk_that_fills_up()
    a_disk_that_is_read_only()
