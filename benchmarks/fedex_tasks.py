"""The tasks of the FedEx quality benchmarks, and running one without a run folder."""

from pathlib import Path
from typing import Any

from benchmarks.runs import EXPERIMENTS
from manyarms.core.job import Result
from manyarms.core.source import Source
from manyarms.federated.job import FedExJob
from manyarms.federated.settings import FedExSettings

MEASURES = {"digits": "accuracy", "parkinsons": "rmse", "shakespeare": "accuracy"}
_FILES = {"parkinsons": ("table", "parkinsons_updrs.csv"), "shakespeare": ("play", "tinyshakespeare.txt")}
_SEARCH_KEYS = {"train", "server", "fedex", "perturb", "tune", "evaluation"}


def search_of(task: str, folder: Path) -> Source:
    """The task's outer search, with its data in `folder`."""
    source = Source.of(EXPERIMENTS / "benchmarks" / f"{task}.yaml")
    if task not in _FILES:
        return source
    key, name = _FILES[task]
    return source.overridden({f"data.{key}": folder.resolve() / name})


def single_run_of(task: str, folder: Path) -> dict[str, Any]:
    """The task's data, model and rounds, with every other setting at its default."""
    return {key: value for key, value in search_of(task, folder).values.items() if key not in _SEARCH_KEYS}


def job_of(source: Source) -> FedExJob:
    return FedExJob(source.settings(FedExSettings))


def finished_job(experiment: dict[str, Any]) -> FedExJob:
    """A run that is evaluated only after its last round."""
    job = job_of(Source.of(experiment).overridden({"evaluation.every": experiment["rounds"]}))
    job.start(None)
    while not job.finished:
        job.step()
    return job


def final_result(experiment: dict[str, Any]) -> Result:
    return finished_job(experiment).result()
