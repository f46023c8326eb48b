"""Peak memory of a whole bandit run, at several lengths."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.output import print_table

STEPS = (10_000, 100_000, 1_000_000, 4_000_000)
EXPERIMENT = (
    "job: bandit\ndata: {env: manyarms/Linear-v0, options: {arms: 10, features: 32}}\nbaseline: false\n"
    "policy: {kind: ucb}\n"
)


def peak_mebibytes(steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bandit.yaml").write_text(EXPERIMENT)
        command = [sys.executable, "-m", "manyarms", "run", "bandit.yaml", "--set", f"steps={steps}"]
        run = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return usage.ru_maxrss / 1024


def main() -> None:
    peak_mebibytes(100)  # compiling the kernels takes memory, once
    peaks = [peak_mebibytes(steps) for steps in STEPS]
    rows = [[f"{n:,}", f"{peak:.0f}", f"{peak / peaks[0]:.3f}"] for n, peak in zip(STEPS, peaks, strict=True)]
    print_table("Peak resident memory", ["steps", "MiB", "ratio to the shortest"], rows)


if __name__ == "__main__":
    main()
