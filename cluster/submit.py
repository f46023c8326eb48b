#!/usr/bin/env python
"""Run or resume an experiment on the Ray cluster that this machine belongs to.

    ray submit cluster/local.yaml cluster/submit.py -- run study/fedex.yaml --out first
    ray submit cluster/local.yaml cluster/submit.py -- resume first

Run folders are under ~/manyarms-runs on the head. `ray submit` uploads this file alone.
"""

import argparse
import os
import sys
import time
from pathlib import Path

RUNS = Path("~/manyarms-runs")

_MEANINGS = {0: "done", 1: "the run failed", 2: "bad input", 130: "interrupted"}
_SECONDS_FOR_NODES = 1800  # a new machine installs torch before it joins


def main(words: list[str]) -> int:
    try:
        options = parse(words)
        from manyarms.cli import app

        if options.nodes > 1:
            wait_for_nodes(options.nodes)
        app(manyarms_arguments(options), prog_name="manyarms")
        status = 0
    except SystemExit as stop:
        status = int(stop.code or 0)
    except KeyboardInterrupt:
        status = 130
    # Both `ray submit` and `ray job submit` turn every failure into 1.
    sys.stdout.flush()
    print(f"manyarms exit status: {status} ({_MEANINGS.get(status, 'unknown')})", file=sys.stderr)
    return status


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run an experiment")
    run.add_argument("file", type=Path, metavar="FILE", help="an experiment file on the head")
    run.add_argument("--out", type=Path, metavar="DIR", help=f"under {RUNS}; by default FILE's name")
    run.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="give it after FILE")
    resume = commands.add_parser("resume", help="continue an interrupted run or grid")
    resume.add_argument("out", type=Path, metavar="DIR", help=f"a run folder under {RUNS}")
    for command in (run, resume):
        command.add_argument("--nodes", type=int, default=1, metavar="N", help="first wait for N nodes")
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser.parse_args(_rejoined(words))


def manyarms_arguments(options: argparse.Namespace) -> list[str]:
    folder = str(RUNS.expanduser() / (options.out or Path(options.file.stem)).expanduser())
    common = ["--address", _address(), *(["--json"] if options.json else [])]
    if options.command == "resume":
        return ["resume", folder, *common]
    assignments = [f"--set={assignment}" for assignment in options.set]
    return ["run", str(options.file.expanduser()), "--out", folder, *assignments, *common]


def wait_for_nodes(count: int, seconds: float = _SECONDS_FOR_NODES) -> None:
    """`ray up` returns once the head runs, while the workers are still being set up."""
    import ray

    from manyarms.errors import InputError
    from manyarms.runtime.connection import connected

    deadline = time.monotonic() + seconds
    shown = 0
    try:
        with connected(_address(), cpus=0):
            while (joined := sum(node["Alive"] for node in ray.nodes())) < count:
                if time.monotonic() > deadline:
                    print(
                        f"Only {joined} of {count} nodes joined. `ray monitor` shows what holds the others.",
                        file=sys.stderr,
                    )
                    sys.exit(1)
                if joined != shown:
                    print(f"Waiting for {count} nodes; {joined} joined so far.", file=sys.stderr)
                shown = joined
                time.sleep(1)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def _address() -> str:
    """Ray's job server names its cluster in the variable."""
    return os.environ.get("RAY_ADDRESS") or "auto"


def _rejoined(words: list[str]) -> list[str]:
    """`ray submit` drops quotes, so `--set 'lr=[0.1, 1]'` arrives as `--set`, `lr=[0.1,` and `1]`."""
    whole: list[str] = []
    for word in words:
        in_value = whole[-2:-1] == ["--set"] or (whole and whole[-1].startswith("--set="))
        if in_value and not word.startswith("--"):
            whole[-1] += f" {word}"
        else:
            whole.append(word)
    return whole


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
