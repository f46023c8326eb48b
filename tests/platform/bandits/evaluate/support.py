from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from manyarms.bandits.evaluate.job import EvaluateJob
from manyarms.core.source import Source

UNIFORM = {"kind": "uniform"}


def experiment(target=UNIFORM, log="log.csv", settings=None, **data):
    return {"job": "evaluate", "data": {"log": log, **data}, "target": target} | (settings or {})


def finished(*arguments, **data):
    """The job at its end, without a run folder and its report."""
    job = EvaluateJob(Source.of(experiment(*arguments, **data)).settings(EvaluateJob.settings_type))
    with closing(job):
        job.start(None)
        while not job.finished:
            job.step()
    return job


def evaluate(*arguments, **data):
    return finished(*arguments, **data).result()


def value(result, estimator="ips"):
    return result["estimates"][estimator]["value"]


def assert_same(found, expected):
    """Two results, or parts of them, agree to rounding."""
    found, expected = (pd.json_normalize(each).iloc[0].to_dict() for each in (found, expected))
    for numbers in (found, expected):
        for key in [
            key for key, value in numbers.items() if not isinstance(value, int | float) or value != value
        ]:
            del numbers[key]
    assert {key: found.get(key) for key in expected if "timing" not in key} == pytest.approx(
        {key: value for key, value in expected.items() if "timing" not in key}, rel=1e-7, abs=1e-12
    )


def clicks(rows=1500, chances=(0.5, 0.3, 0.2)):
    """Arm a suits the old, b suits phones, and c nobody."""
    rng = np.random.default_rng(0)
    age = rng.integers(20, 60, rows)
    phone = rng.random(rows) < 0.5
    appeal = np.array([age / 100, 0.1 + 0.8 * phone, 0.05 + 0 * age])
    shown = rng.choice(3, rows, p=chances)
    log = pd.DataFrame(
        {"age": age, "device": np.where(phone, "phone", "desk"), "arm": np.array([*"abc"])[shown]}
    )
    log["reward"] = 1.0 * (rng.random(rows) < appeal[shown, np.arange(rows)])
    log["propensity"] = np.array(chances)[shown]
    log.to_csv("log.csv", index=False)
    return log
