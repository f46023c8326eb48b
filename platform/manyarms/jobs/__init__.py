"""The kinds of job. Each is one folder here and one line below."""

from pkgutil import resolve_name
from typing import Any

from manyarms.errors import SettingError, did_you_mean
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
        raise SettingError("job", f"it is missing. {did_you_mean('', KINDS)}")
    if not isinstance(kind, str) or kind not in KINDS:
        raise SettingError("job", f"there is no kind {kind}. {did_you_mean(str(kind), KINDS)}")
    return resolve_name(KINDS[kind])
