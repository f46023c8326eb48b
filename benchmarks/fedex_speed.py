"""Client updates a second beside Flower and pfl: whole jobs on two cores, as a long run less a short one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import fedex_work
from benchmarks.output import print_table
from benchmarks.runs import EXPERIMENTS

SHORT = 2
EXTRA_ROUNDS = {
    "64-64-10": {"manyarms": 400, "Flower": 16, "pfl": 60},
    "small CNN": {"manyarms": 120, "Flower": 14, "pfl": 40},
    "784-200-10": {"manyarms": 70, "Flower": 9, "pfl": 30},
}
"""Enough that the difference takes about ten seconds."""


def experiment(model: str, *, built_in: bool = True, clients: int = fedex_work.CLIENTS) -> dict[str, Any]:
    own = {"factory": "benchmarks.fedex_work:network", "options": {"model": model}}
    return {
        "job": "fedex",
        "folder": str(EXPERIMENTS.parent),
        "workers": 2,
        "device": "cpu",
        "data": {"factory": "benchmarks.fedex_work:clients", "options": {"count": clients, "model": model}},
        "model": {"kind": "mlp", "hidden": [int(model.split("-")[1])]} if built_in else own,
        "clients_per_round": fedex_work.CLIENTS,
        "space": {"lr": [fedex_work.LR / 2, fedex_work.LR, fedex_work.LR * 2]},
        "train": {"batch_size": fedex_work.BATCH_SIZE},
    }


def timed(command: list[str]) -> tuple[np.ndarray, str]:
    """The wall and the CPU seconds of a command, with all that it starts; and what it printed."""
    quiet = {"FLWR_TELEMETRY_ENABLED": "0", "RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1"}
    cpu = {}
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = psutil.Popen(
            command, cwd=EXPERIMENTS.parent, env=os.environ | quiet, stdout=output, stderr=subprocess.STDOUT
        )
        while process.poll() is None:  # Ray's processes are never waited for, so their times must be sampled
            with suppress(psutil.NoSuchProcess):
                for each in [process, *process.children(recursive=True)]:
                    cpu[each.pid] = sum(each.cpu_times()[:2])
            time.sleep(0.2)
        wall = time.perf_counter() - began
        output.seek(0)
        printed = output.read()
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{printed}")
    return np.array([wall, sum(cpu.values())]), printed


def ours(model: str, rounds: int, *, built_in: bool) -> np.ndarray:
    # The peers evaluate no global model, so this does only after its last round.
    settings = experiment(model, built_in=built_in) | {"rounds": rounds, "evaluation": {"every": rounds}}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "experiment.yaml")
        file.write_text(json.dumps(settings))
        return timed([sys.executable, "-m", "manyarms", "run", str(file), "--out", f"{folder}/run"])[0]


def peers(name: str, python: str, model: str, rounds: int) -> np.ndarray:
    two_processes = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m"]
    module = ["benchmarks.flower_peer"] if name == "Flower" else [*two_processes, "benchmarks.pfl_peer"]
    seconds, printed = timed([python, "-m", *module, model, str(rounds)])
    losses = json.JSONDecoder().raw_decode(printed, printed.index('{"losses"'))[0]["losses"]
    if len(losses) != rounds or (rounds > SHORT and losses[-1] >= losses[0]):
        raise SystemExit(f"{name} did not train:\n{printed}")
    return seconds


def compare(model: str, pythons: dict[str, str]) -> list[list[str]]:
    def rates(side: str, run: Any) -> np.ndarray:
        extra = EXTRA_ROUNDS[model][side]
        return fedex_work.CLIENTS * extra / (run(SHORT + extra) - run(SHORT))

    sides = {name: rates(name, lambda n, name=name: peers(name, pythons[name], model, n)) for name in pythons}
    sides["manyarms, a user's module"] = rates("manyarms", lambda n: ours(model, n, built_in=False))
    if "CNN" not in model:
        sides["manyarms, built-in"] = rates("manyarms", lambda n: ours(model, n, built_in=True))
    return [
        [
            model,
            name,
            *(
                f"{rate:,.0f} ({rate / flower:.1f}×)"
                for rate, flower in zip(own, sides["Flower"], strict=True)
            ),
        ]
        for name, own in sides.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower", required=True, help="the Python of an environment with Flower")
    parser.add_argument("--pfl", help="the same for pfl")
    parser.add_argument("models", nargs="*", default=list(fedex_work.INPUT_SHAPES))
    arguments = parser.parse_args()
    pythons = {"Flower": arguments.flower} | ({"pfl": arguments.pfl} if arguments.pfl else {})
    for model in arguments.models:
        header = ["model", "side", "a second", "a CPU second"]
        print_table("Client updates, and as a multiple of Flower's", header, compare(model, pythons))


if __name__ == "__main__":
    main()
