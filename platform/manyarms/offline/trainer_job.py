"""A call to `offline_trainer` as a job for the runner, and its folder."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from manyarms.core.checkpoint import Checkpoint
from manyarms.core.files import as_write_error
from manyarms.core.folder import RunFolder, new_folder
from manyarms.core.job import Metrics, Result
from manyarms.core.metrics import LogPosition
from manyarms.core.settings import JobSettings, Resources
from manyarms.core.state_file import read_state
from manyarms.errors import InputError
from manyarms.offline.base import TrainingJob
from manyarms.offline.evaluator import EnvEvaluator
from manyarms.offline.plan import Plan
from manyarms_models.offline import Hooks, LearnerAdapter
from manyarms_models.state import State

_MAX_WORKER_RESTARTS = 3
_OLDER_KIND = "offline_trainer checkpoint"


class TrainerSettings(JobSettings):
    job: str = "offline"
    checkpoint_seconds: float = math.inf  # it is saved at each evaluation
    episodes: int
    confirm_episodes: int
    defining: dict[str, Any]
    """Whatever must be the same for a checkpoint to be of this training."""

    def resources(self) -> Resources | None:
        return Resources(self.workers, 1, 0, "cpu") if self.workers else None

    def defining_values(self) -> dict[str, Any]:
        return self.defining


class TrainerJob(TrainingJob[TrainerSettings]):
    def __init__(self, settings: TrainerSettings, plan: Plan, learner: LearnerAdapter, hooks: Hooks) -> None:
        super().__init__(settings, plan)
        self._learner = learner
        self._hooks = hooks

    def start(self, state: State | None) -> None:
        settings = self.settings
        plan = self._plan
        if plan.env is not None:
            self._evaluator = EnvEvaluator(
                plan.env,
                plan.log,
                plan.schedule.seed,
                settings.episodes,
                settings.confirm_episodes,
                settings.resources(),
                retries=_MAX_WORKER_RESTARTS,
            )
        self._begin(self._learner, self._hooks, state)

    def step(self) -> Metrics:
        row = super().step()
        self.wants_checkpoint = "epoch" in row
        return row

    def result(self) -> Result:
        """There is no `result.json`: the caller takes `training.summary()`, which holds the policy itself."""
        return {}


@contextmanager
def trainer_folder(out: Path | None, defining: dict[str, Any], *, resume: bool) -> Iterator[RunFolder]:
    """A locked folder that is empty, or holds a checkpoint of the same training to resume."""
    if out and out.is_file():
        raise InputError(f"{out} is a file. Choose a new folder.")
    with as_write_error(out or Path("runs")):
        folder = RunFolder((out or new_folder("offline")).resolve())
        folder.path.mkdir(parents=True, exist_ok=True)
    if any(folder.path.iterdir()) and not (resume and folder.checkpoint.exists()):
        remedy = "it has no checkpoint to resume" if resume else "resume=True goes on with a training there"
        raise InputError(f"{out} already holds something. Choose a new folder; {remedy}.")
    if folder.experiment.exists():
        raise InputError(f"{folder.path} is an experiment's run. Continue it with manyarms.resume.")
    with folder.locked():
        if folder.checkpoint.exists():
            _check_and_upgrade(folder, defining)
        yield folder


def _check_and_upgrade(folder: RunFolder, defining: dict[str, Any]) -> None:
    kind, stored = read_state(folder.checkpoint)
    if kind != _OLDER_KIND:
        Checkpoint.read(folder.checkpoint).require_same(defining, "", folder.path)
        return
    checkpoint = Checkpoint(stored["defining"], "", stored["state"], LogPosition(**stored["mark"]))
    checkpoint.require_same(defining, "", folder.path)
    checkpoint.write(folder.checkpoint)
