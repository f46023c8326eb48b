"""The time and the memory that it takes to read a million transitions, in each format. Linux only."""

import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.output import print_table
from manyarms import read_transitions

ROWS = 10**6
FEATURES = 8
EPISODE = 1000
Log = dict[str, np.ndarray]


def make_log(rows: int) -> Log:
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(rows + 1, FEATURES)).round(4).astype(np.float32)
    return {
        "obs": seen[:-1],
        "new_obs": seen[1:],
        "actions": rng.integers(4, size=rows),
        "rewards": seen[1:, 0].copy(),
        "terminateds": np.zeros(rows, bool),
        "truncateds": np.arange(1, rows + 1) % EPISODE == 0,
    }


def write_npz(path: Path, log: Log) -> None:
    with path.open("wb") as file:
        np.savez_compressed(file, **log)


def write_hdf5(path: Path, log: Log) -> None:
    with h5py.File(path, "w") as file:
        file.update(log)


def episodes(log: Log) -> list[Log]:
    starts = range(0, len(log["obs"]), EPISODE)
    return [{name: array[start : start + EPISODE] for name, array in log.items()} for start in starts]


def write_minari(path: Path, log: Log) -> None:
    with h5py.File(path, "w") as file:
        for number, episode in enumerate(episodes(log)):
            episode["obs"] = np.vstack([episode["obs"], episode.pop("new_obs")[-1]])
            file.create_group(f"episode_{number}").update(episode)


def write_json(path: Path, log: Log) -> None:
    with path.open("w") as file:
        for episode in episodes(log):
            exact = {name: a.astype(float).round(4) if a.ndim == 2 else a for name, a in episode.items()}
            print(json.dumps({name: array.tolist() for name, array in exact.items()}), file=file)


def write_parquet(path: Path, log: Log) -> None:
    lists = {
        name: pa.FixedSizeListArray.from_arrays(log[name].ravel(), FEATURES) for name in ("obs", "new_obs")
    }
    pyarrow.parquet.write_table(pa.table(log | lists), path)


def write_csv(path: Path, log: Log) -> None:
    wide = {
        f"{name}_{index}": log[name][:, index] for name in ("obs", "new_obs") for index in range(FEATURES)
    }
    pyarrow.csv.write_csv(pa.table(wide | {name: a for name, a in log.items() if a.ndim == 1}), path)


WRITERS = {
    "npz, compressed": write_npz,
    "HDF5": write_hdf5,
    "Minari": write_minari,
    "Parquet": write_parquet,
    "JSON lines": write_json,
    "CSV": write_csv,
}


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(small: Path, large: Path) -> tuple[float, float]:
    """CPU seconds, and the growth of resident memory at its peak as a multiple of the arrays."""
    read_transitions(small)  # which loads the libraries
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before = resident("VmRSS")
    began = time.process_time()
    log = read_transitions(large)
    seconds = time.process_time() - began
    grown = resident("VmHWM") - before
    assert len(log) == ROWS
    return seconds, grown / sum(array.nbytes for array in vars(log).values())


def main() -> None:
    logs = [make_log(EPISODE), make_log(ROWS)]
    rows = []
    processes = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "small"), Path(folder, "large")]
        for name, write in WRITERS.items():
            for file, log in zip(files, logs, strict=True):
                write(file, log)
            with processes.Pool(1) as fresh:
                seconds, multiple = fresh.apply(measure, files)
            rows.append([name, f"{seconds:.1f}", f"{multiple:.2f}"])
    print_table(f"{ROWS:,} transitions", ["format", "CPU seconds", "peak memory / arrays"], rows)


if __name__ == "__main__":
    main()
