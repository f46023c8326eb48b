"""Gradient steps a CPU-second beside d3rlpy's, on the same log, network and batch, with one thread each."""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import manyarms
from benchmarks.offline_logs import CARTPOLE, PENDULUM, cartpole_logs, pendulum_log
from benchmarks.output import print_table
from manyarms_models.offline import IQL

LEARNERS = {
    "cql": manyarms.DiscreteCQL,
    "bcq": manyarms.DiscreteBCQ,
    "bc": manyarms.BehaviourCloning,
    "iql": IQL,
}
UPDATES = 300
TURNS = 5


def batch_size(log: manyarms.Transitions) -> int:
    return 256 if log.continuous else 64


def ours(kind: str, log: manyarms.Transitions) -> float:
    """From the end of the first evaluation to the start of the second, with metrics and a checkpoint."""
    times: list[float] = []
    with tempfile.TemporaryDirectory() as out:
        manyarms.offline_trainer(
            LEARNERS[kind](log.actions if log.continuous else 2, log.observations),
            log,
            PENDULUM if log.continuous else CARTPOLE,
            epochs=1,
            updates_per_epoch=UPDATES,
            batch_size=batch_size(log),
            episodes=1,
            confirm_episodes=1,
            test_fn=lambda *_: times.append(time.process_time()),
            stop_fn=lambda _: times.append(time.process_time()),
            out=out,
            progress=False,
        )
    return UPDATES / (times[2] - times[1])


def theirs(kind: str, batch: int, file: Path, peer: "subprocess.Popen[str]") -> float:
    print(kind, batch, file, file=peer.stdin, flush=True)
    for line in peer.stdout or ():
        if line.startswith("rate "):
            return float(line.split()[1])
    raise SystemExit("d3rlpy failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", required=True, help="a Python that has d3rlpy")
    parser.add_argument("--kinds", nargs="+", default=list(LEARNERS))
    arguments = parser.parse_args()
    script = Path(__file__).with_name("d3rlpy_peer.py")
    torch.set_num_threads(1)
    rows = []
    command = [arguments.d3rlpy, "-I", script, str(UPDATES)]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer,
    ):
        for kind in arguments.kinds:
            log = pendulum_log(None) if kind == "iql" else cartpole_logs(None)["random"]
            np.savez(file := Path(folder, "log.npz"), **vars(log))
            turns = [(ours(kind, log), theirs(kind, batch_size(log), file, peer)) for _ in range(1 + TURNS)]
            own, other = map(statistics.median, zip(*turns[1:], strict=True))
            rows.append([f"`{kind}`", batch_size(log), f"{own:,.0f}", f"{other:,.0f}", f"{own / other:.1f}"])
        peer.communicate()
    print_table("Updates a CPU-second", ["learner", "batch", "manyarms", "d3rlpy", "ratio"], rows)


if __name__ == "__main__":
    main()
