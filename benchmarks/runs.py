"""Running an experiment for its result or its speed alone."""

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import manyarms
from manyarms.core.run import Run

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


def result_of(experiment: Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return manyarms.run(experiment, overrides=overrides, out=folder, progress=False)


def step_seconds(experiment: Mapping[str, Any], between: Callable[[], object] = int) -> list[float]:
    """The time of each step of a whole run, with its metrics and checkpoints. `between` is not timed."""
    seconds = []
    advance = Run.advance

    def timed(run: Run) -> Any:
        began = time.perf_counter()
        row = advance(run)
        seconds.append(time.perf_counter() - began)
        between()
        return row

    with mock.patch.object(Run, "advance", timed):
        result_of(experiment, {})
    return seconds
