"""Client updates a second beside Flower's simulation: two actors each, and 100 clients a round."""

import argparse
import json
import os
import statistics
import subprocess
from typing import Any

from benchmarks import fedex_work
from benchmarks.output import print_table, verdict
from benchmarks.runs import EXPERIMENTS, step_seconds
from manyarms.runtime.connection import connected

CLIENTS = 100
WARM_UP = 2
TARGETS = {(64, 64): 15, (784, 200): 6}
TARGET_FOR_ANY_MODULE = 3


def experiment(
    features: int, hidden: int, *, built_in: bool = True, clients: int = CLIENTS
) -> dict[str, Any]:
    own = {"factory": "benchmarks.fedex_work:network", "options": {"hidden": hidden}}
    return {
        "job": "fedex",
        "folder": EXPERIMENTS.parent,
        "workers": 2,
        "device": "cpu",
        "data": {
            "factory": "benchmarks.fedex_work:clients",
            "options": {"count": clients, "features": features},
        },
        "model": {"kind": "mlp", "hidden": [hidden]} if built_in else own,
        "clients_per_round": CLIENTS,
        "space": {"lr": [fedex_work.LR / 2, fedex_work.LR, fedex_work.LR * 2]},
        "train": {"batch_size": fedex_work.BATCH_SIZE},
    }


def ours(features: int, hidden: int, *, built_in: bool) -> float:
    rounds = 40  # Flower evaluates no global model, so neither does any round that is timed here
    settings = experiment(features, hidden, built_in=built_in) | {
        "rounds": rounds,
        "evaluation": {"every": rounds},
    }
    return CLIENTS / statistics.median(step_seconds(settings)[WARM_UP:-1])


def flowers(python: str, features: int, hidden: int) -> float:
    command = [python, "-m", "benchmarks.flower_peer", *map(str, (CLIENTS, features, hidden, 12))]
    silent = {
        "FLWR_TELEMETRY_ENABLED": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": str(EXPERIMENTS.parent),
    }
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | silent
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    answers = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"seconds"')]
    if not answers or not answers[0]["losses"] or answers[0]["losses"][-1] >= answers[0]["losses"][0]:
        raise SystemExit(f"Flower did not train:\n{done.stderr}")
    return CLIENTS / statistics.median(answers[0]["seconds"][WARM_UP:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower", required=True, help="the Python of an environment with Flower")
    python = parser.parse_args().flower
    rows = []
    peers = {shape: flowers(python, *shape) for shape in TARGETS}
    with connected("local", cpus=2):
        for shape, peer in peers.items():
            for name, target in (("built-in", TARGETS[shape]), ("a user's module", TARGET_FOR_ANY_MODULE)):
                rate = ours(*shape, built_in=name == "built-in")
                figures = f"{rate:,.0f}", f"{peer:,.0f}", f"{rate / peer:.1f}×"
                rows.append(
                    [
                        f"{shape[0]}-{shape[1]}-10, {name}",
                        *figures,
                        verdict(f"{target}×", rate >= target * peer),
                    ]
                )
    print_table("Client updates a second", ["model", "manyarms", "Flower", "ratio", "target"], rows)


if __name__ == "__main__":
    main()
