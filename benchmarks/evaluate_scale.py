"""Time and peak memory of `manyarms run` for a fixed target on a long log."""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.output import print_table

ARMS = 34
ROWS_AT_ONCE = 500_000

APPEAL = np.linspace(0.02, 0.1, ARMS)
CHANCES = np.linspace(1, 5, ARMS) / (3 * ARMS)
CASES = {  # the file, and the context that is read
    "csv": ("log.csv", []),
    "csv-context": ("log.csv", ["age", "device"]),
    "parquet": ("log.parquet", []),
    "parquet-context": ("log.parquet", ["age", "device"]),
    "cb": ("log.vw.gz", []),
}


def pieces(rows: int) -> Iterator[pa.Table]:
    rng = np.random.default_rng(0)
    for start in range(0, rows, ROWS_AT_ONCE):
        size = min(ROWS_AT_ONCE, rows - start)
        arms = rng.choice(ARMS, size, p=CHANCES)
        outcome = {
            "arm": arms + 1,
            "reward": 1 * (rng.random(size) < APPEAL[arms]),
            "propensity": CHANCES[arms],
        }
        context = {"age": rng.integers(18, 70, size), "device": rng.choice(["phone", "desktop"], size)}
        yield pa.table(outcome | context)


def write_log(path: Path, rows: int) -> None:
    if path.suffix == ".gz":
        with gzip.open(path, "wt", compresslevel=1) as file:
            for piece in pieces(rows):
                columns = zip(*piece.to_pydict().values(), strict=True)
                file.write(
                    "".join(f"{a}:{-r}:{p} | age:{age} {device}\n" for a, r, p, age, device in columns)
                )
        return
    writer = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with writer(path, next(pieces(1)).schema) as file:
        for piece in pieces(rows):
            file.write_table(piece)


def measure(log: Path, context: list[str]) -> tuple[float, float, dict[str, float]]:
    """Seconds, peak resident bytes, and the doubly robust estimate."""
    experiment = {
        "job": "evaluate",
        "data": {"log": str(log), "context": context},
        "target": {"kind": "uniform"},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "evaluate.yaml").write_text(json.dumps(experiment))
        command = [sys.executable, "-m", "manyarms", "run", "evaluate.yaml", "--out", "out"]
        began = time.monotonic()
        run = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(run.pid, 0)
        if status:
            raise SystemExit(f"{command} failed.")
        result = json.loads(Path(folder, "out", "result.json").read_text())
    return time.monotonic() - began, usage.ru_maxrss * 1024, result["estimates"]["dr"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for case in arguments.only:
            name, context = CASES[case]
            if not (log := Path(folder, name)).exists():
                write_log(log, arguments.rows)
            seconds, peak, estimate = measure(log, context)
            interval = f"{estimate['low']:.5f} to {estimate['high']:.5f}"
            rows.append([case, f"{seconds:.0f}", f"{peak / 1e6:.0f}", interval])
    title = f"{arguments.rows:,} rows, {ARMS} arms; the uniform target truly earns {APPEAL.mean():.5f}"
    print_table(title, ["log", "seconds", "peak MB", "doubly robust"], rows)


if __name__ == "__main__":
    main()
