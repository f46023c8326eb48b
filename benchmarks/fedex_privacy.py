"""What `privacy: {epsilon: 3}` costs in accuracy with 2,000 clients, with every other key at its default."""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from benchmarks.fedex_tasks import final_result
from benchmarks.output import print_table
from manyarms.core.threads import limited_threads

CLIENTS = 2000
PRIVACY = {"epsilon": 3, "delta": 1e-5}


def writers(seed: int) -> list[dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Each client has noisy copies of a few classes of digits. No image is both trained and tested on."""
    rng = np.random.default_rng(seed)
    images, labels = load_digits(return_X_y=True)
    is_test = rng.random(len(labels)) < 0.25

    def rows(mix: np.ndarray, allowed: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        weights = mix[labels] * allowed
        chosen = rng.choice(len(labels), count, p=weights / weights.sum())
        return images[chosen] / 16 + rng.normal(0, 0.1, (count, 64)), labels[chosen]

    mixes = rng.dirichlet(np.full(10, 0.5), CLIENTS)
    return [{"train": rows(mix, ~is_test, 20), "test": rows(mix, is_test, 5)} for mix in mixes]


def experiment(table: Path | None) -> dict[str, Any]:
    data: dict[str, Any] = {"factory": "benchmarks.fedex_privacy:writers"}
    if table is not None:
        data = {"table": table.resolve(), "label": "label", "clients": CLIENTS, "dirichlet": 0.5}
    return {"job": "fedex", "workers": 0, "data": data, "rounds": 60}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path, nargs="*", help="more tasks, each with a column named label")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    rows = []
    for table in (None, *arguments.tables):
        rows.append([table.name.partition(".")[0] if table else "digits"])
        for keys in ({}, {"clients_per_round": CLIENTS // 5}, {"privacy": PRIVACY}):
            results = [
                final_result(experiment(table) | keys | {"seed": seed}) for seed in range(arguments.seeds)
            ]
            rows[-1].append(f"{100 * statistics.fmean(result['test_accuracy'] for result in results):.1f}")
    header = ["task", "no privacy", "no privacy, 400 clients a round", "ε = 3"]
    print_table(f"Test accuracy over {arguments.seeds} seeds, %", header, rows)


if __name__ == "__main__":
    with limited_threads(1):
        main()
