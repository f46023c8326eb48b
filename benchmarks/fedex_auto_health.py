"""Whether runs of `tuner: auto` end as dead models, on a folder of classification tables."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks.fedex_auto_tables import experiment
from benchmarks.fedex_tasks import finished_job
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads
from manyarms.federated.data import load_federation

FIRST_SEED = 100
DEAD_SHARE = 0.1


def active_share(table: Path, seed: int) -> float:
    """The share of the last model's hidden units that fire on some test row. 0 if a weight is not finite."""
    job = finished_job(experiment(table) | {"tuner": "auto", "seed": seed})
    with tempfile.TemporaryDirectory() as folder:
        job.artifacts()["model.safetensors"](file := Path(folder, "model.safetensors"))
        weights = safetensors.numpy.load(file.read_bytes())
    if not all(np.isfinite(array).all() for array in weights.values()):
        return 0.0
    federation = load_federation(job.settings.data, seed, job.settings.code)
    hidden = federation.rows.x[federation.split.pooled.test] @ weights["0.weight"].T + weights["0.bias"]
    return float((hidden > 0).any(axis=0).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="+", help="each with a column named label")
    parser.add_argument("--seeds", type=int, default=9)
    arguments = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    shares = np.array([active_share(table, seed) for table in arguments.tables for seed in seeds])
    row = [len(shares), (shares < DEAD_SHARE).sum(), f"{shares.min():.0%}"]
    print_table("The last models", ["runs", "dead", "fewest active units"], [row])


if __name__ == "__main__":
    with limited_threads(1):
        main()
