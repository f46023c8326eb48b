"""The training loop as a resumable job, which `job: offline` and `offline_trainer` share."""

from typing import Any, TypeVar

from manyarms.core.job import Job, Metrics
from manyarms.core.saved import save
from manyarms.core.settings import JobSettings
from manyarms.offline.evaluator import EnvEvaluator
from manyarms.offline.plan import Plan
from manyarms_models.offline import Hooks, LearnerAdapter, Training
from manyarms_models.state import State

POLICY_FILE = "policy.safetensors"

_S = TypeVar("_S", bound=JobSettings)


class TrainingJob(Job[_S]):
    """A subclass's `start` builds the learner and any evaluator with actors, and then calls `_begin`."""

    unit = "update"

    def __init__(self, settings: _S, plan: Plan) -> None:
        super().__init__(settings)
        self.total = plan.schedule.updates
        self._plan = plan
        self._evaluator: EnvEvaluator | None = None
        self._ended = False

    @property
    def finished(self) -> bool:
        return self._ended

    def step(self) -> Metrics:
        row = self.training.step()
        self._update_progress()
        return row

    def get_state(self) -> State | None:
        return self.training.get_state() if self._learner.storable else None

    def close(self) -> None:
        if self._evaluator is not None:
            self._evaluator.close()

    def _begin(self, learner: LearnerAdapter, hooks: Hooks, state: State | None) -> None:
        def on_best(policy: Any) -> None:
            self._save(policy)
            if hooks.save_fn:
                hooks.save_fn(policy)

        plan = self._plan
        evaluator = plan.held_out or self._evaluator
        assert evaluator is not None
        self._learner = learner
        all_hooks = Hooks(hooks.test_fn, on_best, hooks.stop_fn, hooks.reward_metric)
        self.training = Training(learner, plan.log, plan.training_rows, evaluator, plan.schedule, all_hooks)
        if state is not None:
            self.training.set_state(state)
            # The file may be of an evaluation after the checkpoint, which an env need not repeat.
            self._save(self.training.best_policy)
        self._update_progress()

    def _save(self, policy: Any) -> None:
        if self._learner.storable:
            save(self._learner.artifact(policy), self.folder / POLICY_FILE)

    def _update_progress(self) -> None:
        self.done = self.training.updates
        self.status = self.training.status
        self._ended = bool(self.training.ended_by)
