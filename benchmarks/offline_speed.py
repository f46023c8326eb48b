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
from benchmarks.offline_logs import CARTPOLE, cartpole_logs
from benchmarks.output import print_table, verdict

LEARNERS = {"cql": manyarms.DiscreteCQL, "bcq": manyarms.DiscreteBCQ, "bc": manyarms.BehaviourCloning}
UPDATES = 300
TURNS = 5
TARGET = 2


def ours(kind: str, log: manyarms.Transitions) -> float:
    """From the end of the first evaluation to the start of the second, with metrics and a checkpoint."""
    times: list[float] = []
    with tempfile.TemporaryDirectory() as out:
        manyarms.offline_trainer(
            LEARNERS[kind](2, log.observations),
            log,
            CARTPOLE,
            epochs=1,
            updates_per_epoch=UPDATES,
            episodes=1,
            confirm_episodes=1,
            test_fn=lambda *_: times.append(time.process_time()),
            stop_fn=lambda _: times.append(time.process_time()),
            out=out,
            progress=False,
        )
    return UPDATES / (times[2] - times[1])


def theirs(kind: str, peer: "subprocess.Popen[str]") -> float:
    print(kind, file=peer.stdin, flush=True)
    for line in peer.stdout or ():
        if line.startswith("rate "):
            return float(line.split()[1])
    raise SystemExit("d3rlpy failed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--d3rlpy", required=True, help="a Python that has d3rlpy")
    python = parser.parse_args().d3rlpy
    script = Path(__file__).with_name("d3rlpy_peer.py")
    torch.set_num_threads(1)
    log = cartpole_logs(None)["random"]
    rows = []
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "log.npz"), **vars(log))
        command = [python, "-I", script, file, str(UPDATES)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
            for kind in LEARNERS:
                turns = [(ours(kind, log), theirs(kind, peer)) for _ in range(1 + TURNS)][1:]
                own, other = map(statistics.median, zip(*turns, strict=True))
                ratios.append(own / other)
                rows.append([f"`{kind}`", f"{own:,.0f}", f"{other:,.0f}", f"{own / other:.1f}"])
            peer.communicate()
    print_table("Updates a CPU-second", ["learner", "manyarms", "d3rlpy", "ratio"], rows)
    print(verdict(f"\n{TARGET} times d3rlpy", min(ratios) >= TARGET))


if __name__ == "__main__":
    main()
