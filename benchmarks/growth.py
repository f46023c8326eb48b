"""CPU time and peak memory of each example, at its own size and at ten times that.

python -m benchmarks.growth [NAME ...]
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.output import print_table
from manyarms.api import copy_examples

# The benchmark's own time would hide the engine's.
_INSTANT = "benchmark=echo seconds=$((KNOB_CACHE_KIB % 97 + KNOB_PAGE_SIZE % 89))"
_INSTANT_XZ = "benchmark=echo size $((KNOB_NICE_LEN % 97 + KNOB_LC)); echo time $((100 + KNOB_DEPTH))ms"
_TEN_LOGS = "data.log=ten_logs.csv"

TENFOLD = {
    "bandit": ("steps", [], ["steps=17970"]),
    "bandit_auto": ("steps", [], ["steps=17970"]),
    "ranking": ("steps", [], ["steps=50000"]),
    "bandit_grid": ("trials", [], [f"seed={{grid_search: {list(range(30))}}}"]),
    "fedex": ("rounds", [], ["rounds=600"]),
    "fedex_auto": ("rounds", [], ["rounds=500"]),
    "fedex_cnn": ("rounds", ["evaluation.patience=null"], ["rounds=300"]),
    "fedex_personalised": ("rounds", [], ["rounds=1500"]),
    "fedex_grid": ("trials", [], ["tune.samples=90"]),
    "fedex_search": ("rounds", [], ["rounds=500", "tune.budget=4500"]),
    "knobs": ("trials", [_INSTANT], ["trials=500"]),
    "knobs_xz": ("trials", [_INSTANT_XZ, "max_seconds=null"], ["trials=400"]),
    "evaluate": ("rows", [], [_TEN_LOGS]),
    "evaluate_grid": ("rows", [], [_TEN_LOGS]),
    "offline": ("rows and updates", [], ["data.record.steps=200000", "epochs=50"]),
    "offline_control": ("rows and updates", [], ["data.record.steps=300000", "epochs=40"]),
    "offline_grid": ("rows", [], ["data.record.steps=200000"]),
    "episodic": ("steps", [], ["steps=80000"]),
    "episodic_bandit": ("steps", [], ["steps=100000"]),
}
"""By example: what grows, the changes at both sizes, and those that make it ten times as large."""


def measure(folder: Path, name: str, changes: list[str]) -> tuple[float, float]:
    """CPU seconds and peak MiB, over the run's process and all that it starts. Shared pages count once."""
    command = [sys.executable, "-m", "manyarms", "run", f"{name}.yaml", *(f"--set={c}" for c in changes)]
    run = psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    seconds: dict[psutil.Process, float] = {}
    peak = 0
    while run.poll() is None:
        memory = 0
        with suppress(psutil.Error):
            for process in [psutil.Process(run.pid), *run.children(recursive=True)]:
                with suppress(psutil.Error):
                    seconds[process] = sum(process.cpu_times()[:2])
                    memory += process.memory_full_info().pss
        peak = max(peak, memory)
        time.sleep(0.3)
    if run.returncode:
        raise SystemExit(f"{command} failed.")
    return sum(seconds.values()), peak / 2**20


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        copy_examples(folder := Path(temporary))
        header, *lines = (folder / "evaluate_clicks.csv").read_text().splitlines(keepends=True)
        (folder / "ten_logs.csv").write_text(header + "".join(lines) * 10)
        for name in ("bandit", "bandit_auto"):
            measure(folder, name, [])  # compiling the kernels takes time, once
        for name in sys.argv[1:] or TENFOLD:
            grows, both, larger = TENFOLD[name]
            (time_1, memory_1), (time_10, memory_10) = (
                measure(folder, name, c) for c in (both, both + larger)
            )
            rows.append([f"`{name}`", grows, *(f"{x:,.0f}" for x in (time_1, time_10, memory_1, memory_10))])
            print(*rows[-1], file=sys.stderr)
    print_table("Growth", ["example", "ten times the", "CPU s", "at 10×", "MiB", "at 10×"], rows)


if __name__ == "__main__":
    main()
