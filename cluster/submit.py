#!/usr/bin/env python
"""Run or resume an experiment on the Ray cluster that this machine belongs to.

    ray submit cluster/local.yaml cluster/submit.py -- run study/fedex.yaml --out first
    ray submit cluster/local.yaml cluster/submit.py -- resume first

Run folders are under ~/manyarms-runs on the head. `ray submit` uploads this file alone.
"""

import argparse
import os
import sys
import warnings
from pathlib import Path

RUNS = Path("~/manyarms-runs")

_MEANINGS = {0: "done", 1: "the run failed", 2: "bad input", 130: "interrupted"}
_SECONDS_FOR_NODES = 1800  # a new machine installs torch before it joins


def main(words: list[str]) -> int:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        options = parse(words)
        from manyarms.cli import app

        if options.command == "run" and _continues(options):
            prepare_to_continue(options)
        if options.nodes > 1:
            wait_for_nodes(options.nodes, options.wait)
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
    run.add_argument("--resume", action="store_true", help="if DIR already holds a run, continue that")
    resume = commands.add_parser("resume", help="continue an interrupted run or grid")
    resume.add_argument("out", type=Path, metavar="DIR", help=f"a run folder under {RUNS}")
    for command in (run, resume):
        command.add_argument(
            "--nodes", type=int, default=1, metavar="N", help="first ask for N nodes, and wait"
        )
        command.add_argument(
            "--wait", type=float, default=_SECONDS_FOR_NODES, metavar="SECONDS", help="the limit of that wait"
        )
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser.parse_args(_rejoined(words))


def manyarms_arguments(options: argparse.Namespace) -> list[str]:
    folder = str(_folder(options))
    common = ["--address", _address(), *(["--json"] if options.json else [])]
    if _continues(options):
        return ["resume", folder, *common]
    assignments = [f"--set={assignment}" for assignment in options.set]
    return ["run", str(options.file.expanduser()), "--out", folder, *assignments, *common]


def prepare_to_continue(options: argparse.Namespace) -> None:
    """Give the stored run the settings that may change, and refuse a change to any other.

    Otherwise an edited job that kept its `--out` would pass the old run off as its own.
    """
    import manyarms
    from manyarms.core.files import write_atomically
    from manyarms.core.folder import RunFolder
    from manyarms.core.settings import FREE_ON_RESUME
    from manyarms.core.source import Source, parse_overrides
    from manyarms.core.yaml_files import dump_yaml

    folder = RunFolder(_folder(options))
    try:
        wanted = manyarms.check(options.file.expanduser(), overrides=parse_overrides(options.set)).settings
        stored = Source.of(folder.experiment).values
        different = {key for key in stored.keys() | wanted.keys() if stored.get(key) != wanted.get(key)}
        # A range decides which trials a grid has.
        ranges = {key for key, value in (*stored.items(), *wanted.items()) if isinstance(value, dict)}
        if changed := sorted(different - (set(FREE_ON_RESUME) - ranges)):
            raise manyarms.InputError(
                f"{folder.path} holds a run with another {', '.join(changed)}. Choose a new --out, or "
                "continue that run as it is with `resume`."
            )
        if different and not folder.result.exists():
            with folder.locked():
                write_atomically(folder.experiment, dump_yaml(wanted).encode())
    except manyarms.InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def wait_for_nodes(count: int, seconds: float) -> None:
    """`ray up` returns once the head runs. Its workers are still being set up, or start only when asked."""
    from manyarms.distributed.connection import connected
    from manyarms.distributed.placement import await_node_count
    from manyarms.errors import InputError, RunError

    try:
        with connected(_address(), cpus=0):
            if not await_node_count(count, seconds):
                raise InputError(f"This cluster cannot have {count} nodes. Lower --nodes, or allow it more.")
    except (InputError, RunError) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _folder(options: argparse.Namespace) -> Path:
    return RUNS.expanduser() / (options.out or Path(options.file.stem)).expanduser()


def _continues(options: argparse.Namespace) -> bool:
    return options.command == "resume" or (options.resume and (_folder(options) / "experiment.yaml").exists())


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
