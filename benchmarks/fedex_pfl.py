"""Client updates a CPU second beside pfl, in one process each, on a user's module and on the LoRA example."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import pandas as pd
import torch

import manyarms
from benchmarks import fedex_work
from benchmarks.output import print_table
from benchmarks.runs import EXPERIMENTS
from manyarms.core.run import Run
from manyarms.core.threads import limited_threads


def lora_work(questions: Path | None) -> dict[str, Any]:
    sys.path.insert(0, str(EXPERIMENTS))
    import fedex_lora

    table = pd.read_csv(questions) if questions else fedex_lora.made_up_questions()
    table = table.sample(320, random_state=0)
    clients = [
        {"train": rows[len(rows) // 5 :], "validation": rows[: len(rows) // 5], "test": rows[:1]}
        for rows in fedex_lora.clients_of(table, count=4)
    ]
    train = {"optimizer": "adamw", "lr": 0.001, "batch_size": 16}
    return {
        "model": fedex_lora.lora_model(table["label"].nunique()),
        "clients": clients,
        "train": train,
        "rounds": 4,
    }


def perceptron_work() -> dict[str, Any]:
    clients = fedex_work.clients(fedex_work.CLIENTS, "784-200-10")
    train = {"optimizer": "sgd", "lr": fedex_work.LR, "batch_size": fedex_work.BATCH_SIZE}
    return {"model": fedex_work.network("784-200-10"), "clients": clients, "train": train, "rounds": 12}


def our_clocks(work: dict[str, Any]) -> list[float]:
    """The CPU clock as each round begins."""
    clocks = []
    advance = Run.advance

    def timed(run: Run) -> Any:
        clocks.append(time.process_time())
        return advance(run)

    keys = {"clients_per_round": len(work["clients"]), "evaluation": {"every": work["rounds"]}}
    with mock.patch.object(Run, "advance", timed), tempfile.TemporaryDirectory() as out:
        manyarms.federate(**work, **keys, out=out, progress=False)
    return clocks


def pfl_clocks(python: str, work: dict[str, Any]) -> list[float]:
    with tempfile.NamedTemporaryFile(suffix=".pt") as file:
        torch.save(work, file.name)
        command = [python, "-m", "benchmarks.pfl_peer", file.name]
        printed = subprocess.check_output(command, cwd=EXPERIMENTS.parent, text=True)
    return json.loads(printed.splitlines()[-1])["clocks"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl", required=True, help="the Python of an environment with pfl")
    parser.add_argument("--questions", type=Path, help="Banking77, or another CSV file for the example")
    arguments = parser.parse_args()
    works = {"784-200-10": perceptron_work(), "LoRA, the example's questions": lora_work(None)}
    if arguments.questions:
        works[f"LoRA, {arguments.questions.name}"] = lora_work(arguments.questions)
    rows = []
    for name, work in works.items():
        ours, theirs = (  # the first round warms up
            len(work["clients"]) * (len(clocks) - 2) / (clocks[-1] - clocks[1])
            for clocks in (our_clocks(work), pfl_clocks(arguments.pfl, work))
        )
        rows.append([name, f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.1f}×"])
    print_table("Client updates a CPU second", ["model", "manyarms", "pfl", "ratio"], rows)


if __name__ == "__main__":
    with limited_threads(1):
        main()
