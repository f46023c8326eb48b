"""The registry of job kinds. A job's class is imported when it is first needed."""

from pkgutil import resolve_name
from typing import Any

from manyarms.core.job import Job
from manyarms.errors import SettingError, did_you_mean

KINDS = {
    "bandit": "manyarms.bandits.simulate.job:BanditJob",
    "episodic": "manyarms.episodic.job:EpisodicJob",
    "evaluate": "manyarms.bandits.evaluate.job:EvaluateJob",
    "fedex": "manyarms.federated.job:FedExJob",
    "knobs": "manyarms.knobs.job:KnobsJob",
    "offline": "manyarms.offline.job:OfflineJob",
}


def job_type(kind: object) -> type[Job[Any]]:
    if kind is None:
        raise SettingError("job", f"it is missing. {did_you_mean('', KINDS)}")
    if not isinstance(kind, str) or kind not in KINDS:
        raise SettingError("job", f"there is no kind {kind}. {did_you_mean(str(kind), KINDS)}")
    return resolve_name(KINDS[kind])
