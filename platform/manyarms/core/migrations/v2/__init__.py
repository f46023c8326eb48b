"""The migration of state files from version 1 to version 2.

Each subject's module has three tables, of functions that work on plain data:

- `FILES`, by the kind of file: the new state, from the old one.
- `JOBS`, by job: the new state of a checkpoint, from its old state and its settings.
- `PINS`, by job: from a run's settings and its `state`, the values that it must keep where its file
  does not give them.
"""

from manyarms.core.migrations.v2 import bandits, episodic, evaluate, federated, knobs, offline
from manyarms_models.state import State

_SUBJECTS = (bandits, episodic, evaluate, federated, knobs, offline)
_FILES = {kind: step for subject in _SUBJECTS for kind, step in subject.FILES.items()}
_JOBS = {job: step for subject in _SUBJECTS for job, step in subject.JOBS.items()}
_PINS = {job: step for subject in _SUBJECTS for job, step in subject.PINS.items()}

_FIRST_TRIAL = "trial 0001's "


def upgrade(kind: str, state: State) -> State:
    """Return version 2 of a state file's content."""
    if kind == "checkpoint":
        return _checkpoint(state)
    return _FILES[kind](state) if kind in _FILES else state


def _checkpoint(stored: State) -> State:
    # Some runs recorded their device, which may change on resuming.
    recorded = {key: value for key, value in stored["settings"].items() if not _is_placement(key)}
    is_grid = "the number of trials" in recorded
    settings = {key.removeprefix(_FIRST_TRIAL): value for key, value in recorded.items()}
    job = settings.get("job", "offline")  # offline_trainer records no job
    state = stored["state"]
    if state is not None and not is_grid and job in _JOBS:
        state = _JOBS[job](state, settings)
    pinned = _PINS[job](settings | {"state": state}) if job in _PINS else {}
    # A setting that the run left open now has its pinned value.
    recorded = {
        key: value
        for key, value in recorded.items()
        if value is not None or key.rpartition("'s ")[2] not in pinned
    }
    return stored | {"settings": recorded, "state": state, "pinned": pinned}


def _is_placement(key: str) -> bool:
    name = key.rpartition("'s ")[2]
    return name in ("checkpoint_seconds", "device", "gpus_per_worker", "node_wait_seconds")
