"""Running an experiment for its result alone."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import manyarms

EXPERIMENTS = Path(__file__).parents[1] / "experiments"


def result_of(experiment: Path | Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return manyarms.run(experiment, overrides=overrides, out=folder, progress=False)
