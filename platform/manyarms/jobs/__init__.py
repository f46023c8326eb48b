"""The kinds of job. Each is one folder here and one line below."""

from importlib import import_module
from typing import Any

from manyarms.experiment.errors import SettingError, suggestion
from manyarms.experiment.job import Job

KINDS = {
    "bandit": "manyarms.jobs.bandit.job:BanditJob",
    "episodic": "manyarms.jobs.episodic.job:EpisodicJob",
    "evaluate": "manyarms.jobs.evaluate.job:EvaluateJob",
    "fedex": "manyarms.jobs.fedex.job:FedExJob",
    "knobs": "manyarms.jobs.knobs.job:KnobsJob",
    "offline": "manyarms.jobs.offline.job:OfflineJob",
}


def job_type(kind: object) -> type[Job[Any]]:
    if kind is None:
        raise SettingError("job", f"it is missing. {suggestion('', KINDS)}")
    if not isinstance(kind, str) or kind not in KINDS:
        raise SettingError("job", f"there is no kind {kind}. {suggestion(str(kind), KINDS)}")
    module, _, name = KINDS[kind].partition(":")
    return getattr(import_module(module), name)
