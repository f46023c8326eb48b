"""`manyarms.evaluate`: the evaluation job as one call, on data and policies that may be in memory."""

import json
from collections.abc import Mapping
from contextlib import ExitStack, closing
from os import PathLike, fspath
from typing import Any

import pandas as pd
import pyarrow as pa

from manyarms.bandits.evaluate.job import EvaluateJob
from manyarms.bandits.evaluate.report import summary
from manyarms.bandits.evaluate.settings import EvaluateSettings, InMemory, TargetSettings
from manyarms.core.files import to_json
from manyarms.core.folder import RunFolder
from manyarms.core.paths import StrPath, user_path
from manyarms.core.source import Source
from manyarms.core.threads import limited_threads
from manyarms.distributed.connection import connected
from manyarms.distributed.local import run_to_end
from manyarms.distributed.placement import ensure_capacity
from manyarms.errors import InputError
from manyarms_models.bandits.base import Policy


class Evaluation(dict[str, Any]):
    """The result of an evaluation, with the same keys as `result.json`. It prints as a summary.

    Attributes:
        policy: The bandit that was fitted from the log, if the target asked for one.
    """

    policy: Policy | None = None

    def __repr__(self) -> str:
        lines = summary(self)
        width = max(map(len, lines))
        return "\n".join(f"{label:<{width}}  {text}" for label, text in lines.items())


def evaluate(
    log: Any,
    target: Any = None,
    *,
    targets: Any = None,
    out: StrPath | None = None,
    address: str | None = None,
    progress: bool = False,
    **keys: Any,
) -> Evaluation:
    """Estimate what a policy would have earned on a log of decisions, and compare that with the log.

    Args:
        log: A pandas or Polars frame, an Arrow table, or a path, a folder, a pattern, a URI or a list
            of those; or a store's path or `postgresql://` address.
        target: The policy. It is a bandit, a function from a DataFrame of contexts to each arm's probability,
            or the job's `target` block, such as `{"column": "p_new"}`.
            A list of those, or a dict of them by name, compares several.
        targets: Such a list or dict, in place of `target`, as in the job.
        out: A new folder for the report and the checkpoints. By default nothing is written.
        address: The Ray cluster to use with `workers`.
        progress: Show progress on standard error, if there is an `out`.
        **keys: The job's `data` keys, such as `arm`, `reward`, `propensity`, `context` and `unit`, and its
            top-level ones, such as `confidence` and `workers`.

    Returns:
        The result, led by `verdict`, `estimate` and `gain`. Its attribute `policy` is any fitted bandit.

    Raises:
        InputError: If the log, the target or a key is wrong.

    Examples:
        >>> import manyarms, pandas
        >>> log = pandas.DataFrame({"arm": ["a", "b"] * 100, "reward": [1, 0, 1, 1] * 50, "propensity": 0.5})
        >>> log["p_new"] = (log["arm"] == "a") * 1.0
        >>> result = manyarms.evaluate(log, {"column": "p_new"})
        >>> result["verdict"], round(result["estimate"]["value"], 1)
        ('better', 1.0)
    """
    if (target is None) == (targets is None):
        raise InputError("Give either a target or targets, such as {'kind': 'uniform'}.")
    policies = _targets(targets if target is None else target)
    keys = {key: each.tolist() if isinstance(each, pd.Index) else each for key, each in keys.items()}
    top = {key: keys.pop(key) for key in list(keys) if key in EvaluateSettings.model_fields}
    source = Source.of({**top, "job": "evaluate", "data": {**keys, "log": _log(log)}, **policies})
    with source.locating_errors():
        job = EvaluateJob(source.settings(EvaluateSettings))
        if out is None:
            result = Evaluation(json.loads(to_json({"job": "evaluate"} | _run_in_memory(job, address))))
        else:
            folder = RunFolder.create(user_path(out), "evaluate", job.settings.resolved())
            with folder.locked():
                result = Evaluation(run_to_end(job, folder, address=address, progress=progress))
    result.policy = job.artifacts().get("policy.safetensors")
    return result


def _run_in_memory(job: EvaluateJob, address: str | None) -> dict[str, Any]:
    with ExitStack() as stack:
        if resources := job.settings.resources():
            stack.enter_context(connected(address, resources.workers * resources.cpus_each))
            ensure_capacity(resources)
        stack.enter_context(limited_threads(job.settings.cpus_per_worker))
        stack.enter_context(closing(job))
        job.start(None)
        while not job.finished:
            job.step()
        return job.result()


def _log(log: Any) -> Any:
    if isinstance(log, str | PathLike):
        return fspath(log)
    if isinstance(log, list | tuple):
        return [fspath(each) if isinstance(each, PathLike) else each for each in log]
    if isinstance(log, pd.DataFrame | pa.Table):
        return InMemory(log)
    if hasattr(log, "to_arrow"):  # Polars, whose stream has types that pandas cannot take
        return InMemory(log.to_arrow())
    if hasattr(log, "__arrow_c_stream__"):
        return InMemory(pa.table(log))
    raise InputError(
        f"The log is a {type(log).__name__}; give a pandas or Polars frame, an Arrow table or a path."
    )


def _targets(given: Any) -> dict[str, Any]:
    if isinstance(given, list | tuple):
        return {"targets": list(map(_target, given))}
    if isinstance(given, Mapping) and given and all(_is_target(key, value) for key, value in given.items()):
        return {"targets": {name: _target(each) for name, each in given.items()}}
    return {"target": _target(given)}


def _is_target(key: str, value: Any) -> bool:
    """Return whether a dict entry is a named target, rather than one setting of a single target."""
    if isinstance(value, Mapping):
        return key != "probabilities" and not value.keys().isdisjoint(TargetSettings.model_fields)
    return key not in ("function", "saved") and (callable(value) or isinstance(value, Policy))


def _target(given: Any) -> dict[str, Any]:
    if isinstance(given, Policy):
        given = {"saved": given}
    elif callable(given):
        given = {"function": given}
    elif not isinstance(given, Mapping):
        raise InputError(
            f"The target is a {type(given).__name__}; give a bandit, a function of the contexts, "
            "or a dict such as {'column': 'p_new'} or {'kind': 'uniform'}."
        )
    return {
        key: InMemory(each) if callable(each) or isinstance(each, Policy) else each
        for key, each in given.items()
    }
