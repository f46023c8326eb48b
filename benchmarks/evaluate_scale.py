"""Rows a CPU second of an evaluation, beside release 0.1 and one pass of Arrow, and what workers add."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import manyarms
from benchmarks.output import print_table
from benchmarks.release import release_environment
from manyarms.distributed.connection import connected
from manyarms.tables.files import digest

ARMS = 34
ROWS_AT_ONCE = 500_000
CHANCES = np.linspace(1, 5, ARMS) / (3 * ARMS)
APPEAL = np.linspace(0.02, 0.1, ARMS)
CONTEXTS = {"csv": ["age", "device"], "parquet": ["age", "device"], "vw": ["age", "phone"]}
TARGETS: dict[str, dict[str, Any]] = {
    "fixed": {"kind": "uniform"},
    "fitted": {"kind": "ucb", "alpha": 0.25, "batch": 1000},  # the release's defaults
}

# The first run is of a tiny log, and pays for the imports.
TIMED_RUNS = """
import json, re, sys, time, manyarms
seconds = []
for number, experiment in enumerate(json.loads(sys.argv[1])):
    manyarms.run(experiment, out=f"run{number}", progress=False)
    seconds.append(time.process_time())
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(seconds[0], seconds[1] - seconds[0], peak)
"""


def pieces(rows: int) -> Iterator[pa.Table]:
    rng = np.random.default_rng(0)
    for start in range(0, rows, ROWS_AT_ONCE):
        size = min(ROWS_AT_ONCE, rows - start)
        arms = rng.choice(ARMS, size, p=CHANCES)
        rewards = 1 * (rng.random(size) < APPEAL[arms])
        context = {"age": rng.integers(18, 70, size), "device": rng.choice(["phone", "desktop"], size)}
        yield pa.table({"arm": arms + 1, "reward": rewards, "propensity": CHANCES[arms]} | context)


def write_log(folder: Path, format: str, rows: int) -> Path:
    path = folder / f"{rows}.{format}"
    if format == "vw":
        with path.open("w") as file:
            for piece in pieces(rows):
                columns = zip(*piece.to_pydict().values(), strict=True)
                file.writelines(f"{a}:{-r}:{p} | age:{age} {device}\n" for a, r, p, age, device in columns)
        return path
    writer = pyarrow.csv.CSVWriter if format == "csv" else pyarrow.parquet.ParquetWriter
    with writer(path, next(pieces(1)).schema) as file:
        for piece in pieces(rows):
            file.write_table(piece)
    return path


def arrow_seconds(log: Path) -> float:
    """Time one pass of Arrow on one thread. It can only cut Vowpal Wabbit's lines at the bar."""
    began = time.process_time()
    if log.suffix == ".parquet":
        batches = pyarrow.parquet.ParquetFile(log).iter_batches(use_threads=False)
    else:
        is_csv = log.suffix == ".csv"
        reading = pyarrow.csv.ReadOptions(use_threads=False, autogenerate_column_names=not is_csv)
        batches = pyarrow.csv.open_csv(
            log, reading, pyarrow.csv.ParseOptions(delimiter="," if is_csv else "|")
        )
    sum(batch.num_rows for batch in batches)
    return time.process_time() - began


def measure(logs: list[Path], target: dict[str, Any], environment: Mapping[str, str]) -> list[float]:
    """Return the CPU seconds of the start-up and of the second log's run, and the peak memory in kB."""
    experiments = [
        {"job": "evaluate", "data": {"log": str(log), "context": CONTEXTS[log.suffix[1:]]}, "target": target}
        for log in logs
    ]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", TIMED_RUNS, json.dumps(experiments)]
        output = subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.PIPE)
    return list(map(float, output.stdout.split()))


def speed(folder: Path, formats: list[str], rows: int) -> None:
    release = release_environment(folder)
    for environment in (release, os.environ):  # compile into the caches
        measure([write_log(folder, "csv", 5000)] * 2, TARGETS["fitted"], environment)
    table = []
    for format in formats:
        count = rows // 5 if format == "vw" else rows  # the release takes minutes on more
        logs = [write_log(folder, format, size) for size in (2000, count)]
        arrow = arrow_seconds(logs[1])
        for name, target in TARGETS.items():
            old_start, old, _ = measure(logs, target, release)
            start, seconds, peak = measure(logs, target, os.environ)
            times = (arrow, old, seconds, old / seconds, (old + old_start) / (seconds + start))
            table.append(
                [format, name, f"{count:,}", *(f"{each:.2f}" for each in times), f"{peak / 1e3:.0f}"]
            )
    header = ["log", "target", "rows", "Arrow", "0.1", "now", "speed-up", "with start-up", "peak MB"]
    print_table(f"CPU seconds, with {ARMS} arms and two context fields", header, table)


def clocks() -> np.ndarray:
    """Return the wall time, this process's CPU time, and that of Ray's workers."""
    workers = [each for each in psutil.Process().children(recursive=True) if each.name().startswith("ray::")]
    return np.array(
        [time.perf_counter(), time.process_time(), sum(sum(each.cpu_times()[:2]) for each in workers)]
    )


def scale(folder: Path, rows: int) -> None:
    small, large = (write_log(folder, "csv", size) for size in (2000, 4 * rows))
    _, _, peak = measure([small, large], TARGETS["fixed"], os.environ)
    began = time.process_time()
    digest(large)
    hashing = time.process_time() - began
    table = []
    with connected("local", 2):
        for workers in (2, 0, 1, 2):  # the first run only warms up
            began_at = clocks()
            manyarms.evaluate(large, TARGETS["fixed"], context=CONTEXTS["csv"], workers=workers)
            table.append([workers, *(f"{seconds:.1f}" for seconds in clocks() - began_at)])
    title = f"{4 * rows:,} rows of CSV: {peak / 1e3:.0f} MB at the peak, and {hashing:.1f} s to hash the file"
    print_table(title, ["workers", "seconds", "the driver's CPU", "the workers' CPU"], table[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--only", nargs="+", choices=[*CONTEXTS, "workers"], default=[*CONTEXTS, "workers"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if formats := [name for name in arguments.only if name in CONTEXTS]:
            speed(Path(folder), formats, arguments.rows)
        if "workers" in arguments.only:
            scale(Path(folder), arguments.rows)


if __name__ == "__main__":
    main()
